"""The messages between the server and a client, and their serialised form."""
