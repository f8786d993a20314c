"""`llamita load`: a load test of any OpenAI-compatible server. Only --vary imports torch."""
