"""What a traced function reads from the Python around it, and what it writes there.

`watch.py` sees which code runs, `code.py` reads the names in it, and `snapshot.py` walks what those
names reach. Each place that it finds becomes a line of one function, which `guard.py` writes. A
place that has changed before holds a stand-in from `varying.py` instead, and becomes an input.
"""
