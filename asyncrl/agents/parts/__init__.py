"""Parts that several built-in agents share."""
