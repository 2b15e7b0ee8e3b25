"""A lens that first maps each layer's states to the last layer's, fitted from the store."""
