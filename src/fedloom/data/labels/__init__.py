"""Read classes, spans, tags and chats from a table's cells."""
