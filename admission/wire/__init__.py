"""What the servers share: the APIs, the shapes of their errors, and how a reply is read."""
