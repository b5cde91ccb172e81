"""A model is traced once into a graph, lowered to a tape of integers, and run by one native interpreter.

`builder` has the graph and its tensors, and `ops` what a family does with them. `lowering` makes the `tape`.
"""
