"""Runs a step plan on a back end: graphs, the bypass and sampling."""
