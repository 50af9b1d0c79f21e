"""One module per wire API, and the route table that names them."""
