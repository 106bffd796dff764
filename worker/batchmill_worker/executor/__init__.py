"""Turns requests into replies on one model and one context. Knows neither SQL nor Celery."""
