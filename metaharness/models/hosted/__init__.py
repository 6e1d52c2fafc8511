"""Models behind an HTTP API: a wire format, a client, and the model that joins the two."""
