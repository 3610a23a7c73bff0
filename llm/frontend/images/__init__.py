"""From the images in a chat to the spans of a prompt."""
