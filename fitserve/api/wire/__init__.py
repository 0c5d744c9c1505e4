"""The JSON of requests and answers, under OpenAI's names."""
