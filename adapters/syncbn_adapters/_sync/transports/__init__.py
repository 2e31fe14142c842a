"""The ways in which a group's messages travel. `choose.py` is the only file that picks among them."""
