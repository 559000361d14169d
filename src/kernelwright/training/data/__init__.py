"""Tasks with verified solutions, and chats from what the store remembers."""
