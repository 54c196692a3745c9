"""OpenAI's API over one engine, whose batch all requests share."""
