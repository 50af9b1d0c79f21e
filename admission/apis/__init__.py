"""Each wire format: its paths, where its texts are, its errors and its usage."""
