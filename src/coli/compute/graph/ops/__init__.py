"""What a family does with tensors. Each function adds nodes to their graph, and computes nothing."""
