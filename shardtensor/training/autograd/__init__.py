"""What ties whole, plain weights and their gradients to autograd's graph."""
