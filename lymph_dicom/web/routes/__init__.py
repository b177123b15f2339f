"""Route handlers of the review page, the JSON API and monitoring."""
