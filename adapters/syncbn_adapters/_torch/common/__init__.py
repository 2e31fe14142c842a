"""What all other folders of the torch layer use. Nothing here imports them."""
