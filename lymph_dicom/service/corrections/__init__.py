"""Corrects, withdraws and erases what the service has stored. Each change is one transaction."""
