import jax
import numpy as np
import pytest

from synth_flax.decoding.sampling import NO_TOKEN, DecodeConfig, Sampler, choose_tokens
from tests.decoding import toy_model

EOS = 1
GREEDY = DecodeConfig()
PROMPTS = np.array([[2, 3, 4, 5, 0], [3, 5, 5, 5, 5], [4, 0, 2, 5, 5]], np.int32)
LENGTHS = np.array([5, 1, 3], np.int32)


def sampler(model, capacity, max_new_tokens, config=GREEDY, end_ids=(EOS,)):
    settings = config, max_new_tokens, capacity, end_ids
    return jax.jit(lambda *arrays: Sampler(*model, *arrays, *settings).run())


def keys(count):
    return jax.random.split(jax.random.key(0), count)


def endless_table(seed=0):
    table = toy_model.random_table(seed, 6)
    table[:, EOS] = -np.inf
    return table


def greedy_by_hand(table, prompt, capacity, max_new_tokens):
    window, new = list(prompt), []
    while len(new) < max_new_tokens and EOS not in new:
        new.append(int(toy_model.logits_after(table, window).argmax()))
        window.append(new[-1])
        if len(window) > capacity:
            window = window[-max(capacity // 2, 1) :]
    return new + [EOS] * (max_new_tokens - len(new))


@pytest.mark.parametrize(
    ("capacity", "max_new_tokens"), [(5, 1), (12, 8), (11, 8), (5, 20), (8, 20), (2, 6), (1, 6)]
)
def test_greedy_decoding_follows_each_rows_own_window(capacity, max_new_tokens):
    table = endless_table()
    prompts, lengths = PROMPTS[:, :capacity], np.minimum(LENGTHS, capacity)
    run = sampler(toy_model.prefill_and_step(table, capacity), capacity, max_new_tokens)
    assert run(prompts, lengths, keys(3)).tolist() == [
        greedy_by_hand(table, prompt[:length], capacity, max_new_tokens)
        for prompt, length in zip(prompts, lengths, strict=True)
    ]


def test_a_finished_row_overflows_its_cache_without_harm_or_a_refill():
    table = endless_table()
    toy_model.logits_after(table, PROMPTS[0])[EOS] = 100
    prefill, step = toy_model.prefill_and_step(table, 5)
    prefills = []
    run = sampler((toy_model.recording(prefill, prefills), step), 5, 5)
    tokens = run(PROMPTS[:2], LENGTHS[:2], keys(2)).tolist()
    jax.effects_barrier()
    assert tokens == [[EOS] * 5, greedy_by_hand(table, PROMPTS[1, :1], 5, 5)]
    assert EOS not in tokens[1]
    assert len(prefills) == 1


def test_stops_once_every_row_has_ended_and_prefills_at_the_prompts_width():
    table = toy_model.random_table(1, 6)
    table[::5, EOS] = 100
    prefill, step = toy_model.prefill_and_step(table, 64)
    prefills, steps = [], []
    model = toy_model.recording(prefill, prefills), toy_model.recording(step, steps)
    tokens = sampler(model, 64, 60)(PROMPTS, LENGTHS, keys(3)).tolist()
    jax.effects_barrier()
    assert tokens == [greedy_by_hand(table, PROMPTS[i, : LENGTHS[i]], 64, 60) for i in range(3)]
    assert 0 < len(steps) == max(row.index(EOS) for row in tokens) < 59
    assert [call.shape for call in prefills] == [PROMPTS.shape]


def test_a_row_ends_at_any_end_token():
    table = endless_table()
    run = sampler(toy_model.prefill_and_step(table, 20), 20, 10, end_ids=(EOS, 3, 4))
    for row, prompt, length in zip(run(PROMPTS, LENGTHS, keys(3)), PROMPTS, LENGTHS, strict=True):
        endless = greedy_by_hand(table, prompt[:length], 20, 10)
        end = next(at for at, token in enumerate(endless) if token in (3, 4))
        assert row.tolist() == endless[:end] + [EOS] * (10 - end)


def test_the_repetition_penalty_lowers_the_tokens_of_the_prompt_and_of_the_output():
    table = endless_table()
    run = sampler(toy_model.prefill_and_step(table, 20), 20, 6, DecodeConfig(repetition_penalty=9))
    for row, prompt, length in zip(run(PROMPTS, LENGTHS, keys(3)), PROMPTS, LENGTHS, strict=True):
        tokens = prompt[:length].tolist()
        for _ in range(6):
            logits = toy_model.logits_after(table, tokens).copy()
            logits[tokens] = np.minimum(logits[tokens] / 9, logits[tokens] * 9)
            tokens.append(logits.argmax())
        assert row.tolist() == tokens[length:]
    assert tokens[length:] != greedy_by_hand(table, prompt[:length], 20, 6)


def test_logits_that_are_not_numbers_end_their_row_with_no_token():
    table = endless_table()
    toy_model.logits_after(table, PROMPTS[0])[3] = np.nan
    tokens = sampler(toy_model.prefill_and_step(table, 9), 9, 2)(PROMPTS, LENGTHS, keys(3))
    assert tokens[:2].tolist() == [[NO_TOKEN, EOS], greedy_by_hand(table, PROMPTS[1, :1], 9, 2)]


def test_a_sampled_row_does_not_depend_on_its_batch():
    model = toy_model.prefill_and_step(endless_table(), 6)
    run = sampler(model, 6, 16, DecodeConfig(temperature=1.5, top_p=0.95))
    together = run(PROMPTS, LENGTHS, keys(3))
    for row in range(3):
        alone = run(PROMPTS[row, None], LENGTHS[row, None], keys(3)[row, None])
        np.testing.assert_array_equal(alone[0], together[row])


def test_every_row_and_step_draws_afresh():
    table = np.zeros((toy_model.STATES, 1000), np.float32)
    run = sampler(toy_model.prefill_and_step(table, 6), 6, 12, DecodeConfig(temperature=1.0))
    assert len(np.unique(run(PROMPTS, LENGTHS, keys(3)))) > 30


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [15, 40, 5, 30, 10]),
        ({"temperature": 0.5}, [15**2, 40**2, 5**2, 30**2, 10**2]),
        ({"temperature": 1e-37}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "top_k": 2}, [0, 40, 0, 30, 0]),
        ({"temperature": 1.0, "top_k": 99}, [15, 40, 5, 30, 10]),
        ({"temperature": 1.0, "top_p": 0.75}, [15, 40, 0, 30, 0]),
        ({"temperature": 1.0, "top_p": 0.0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.75}, [0, 40, 0, 30, 0]),
    ],
)
def test_frequencies(options, weights):
    draws = 10_000
    logits = np.tile(100 + np.log([15, 40, 5, 30, 10]), (draws, 1))
    tokens = jax.jit(choose_tokens, static_argnums=2)(logits, keys(draws), DecodeConfig(**options))
    frequencies = np.bincount(tokens, minlength=5) / draws
    np.testing.assert_allclose(frequencies, np.divide(weights, sum(weights)), atol=0.02)
    np.testing.assert_array_equal(frequencies > 0, np.array(weights) > 0)


def test_prompts_wider_than_the_cache_are_refused():
    with pytest.raises(ValueError, match="5 tokens don't fit a cache of 4"):
        sampler(toy_model.prefill_and_step(endless_table(), 4), 4, 2)(PROMPTS, LENGTHS, keys(3))
