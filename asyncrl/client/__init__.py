"""The client: handles whose calls travel to one server or several."""
