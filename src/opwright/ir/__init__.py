"""The graph of core ops that every other layer reads or writes."""
