"""The operators' schemas at each opset, and the checks of a node against them."""
