"""Instructions and layouts, with nothing of attention in them."""
