"""The Python API, on which every serving mode is built: messages in, replies out."""
