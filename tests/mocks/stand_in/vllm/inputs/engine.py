def tokens_input(prompt_token_ids, *, cache_salt=None):
    assert isinstance(prompt_token_ids, list)
    return {"type": "token", "prompt_token_ids": prompt_token_ids, "cache_salt": cache_salt}
