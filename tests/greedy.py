"""The independent answer for generation: the model's own, for one prompt at a time."""


def assert_greedy_responses(exp, model, tokenizer, n_queries, max_new_tokens):
    responses = dict(exp.sql("select prompt, response from queries").fetchall())
    assert len(responses) == n_queries
    for prompt, response in responses.items():
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output = model.generate(ids, max_new_tokens=max_new_tokens, do_sample=False)
        expected = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
        assert response.strip() == expected.strip()
