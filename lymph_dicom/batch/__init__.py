"""Analysis of many slides, without the service."""
