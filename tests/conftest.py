pytest_plugins = ["tests.rig.plugin"]
