"""Turning chats and documents into batches."""
