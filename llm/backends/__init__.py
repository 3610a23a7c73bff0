"""The implementations of the decoder's ops."""
