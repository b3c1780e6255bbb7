"""Ways to run a graph. `target.py` and `device.py` say what a target has to provide."""
