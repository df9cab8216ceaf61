"""Parts of networks, and of their training and export, that several agents share."""
