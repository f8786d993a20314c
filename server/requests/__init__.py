"""From a request, in no protocol's terms, to a job for the engine and the events that it yields."""
