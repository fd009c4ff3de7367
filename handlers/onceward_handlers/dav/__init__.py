"""Calendars and address books, over CalDAV and CardDAV."""
