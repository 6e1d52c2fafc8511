"""All that stands between an episode and a model: recorded replies, the budget and retries."""
