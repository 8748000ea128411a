from collections import Counter

import numpy as np
import pytest

from embertier.recommender import seen
from embertier.recommender.histories import Histories, cuts_for
from embertier.recommender.scores import Cases, Scores, most_popular, most_taken
from embertier.search.query import Found


def histories(users):
    """From each user's list of baskets."""
    keys = [key for baskets in users for basket in baskets for key in basket]
    opens = [not i for baskets in users for basket in baskets for i in range(len(basket))]
    lengths = np.int64([sum(map(len, baskets)) for baskets in users])
    return Histories(np.int64(keys), np.array(opens, bool), cuts_for(lengths))


def drawn(random, users):
    sizes = (random.integers(1, 4, random.integers(6)) for _ in range(users))
    return [[random.integers(-8, 8, size).tolist() for size in baskets] for baskets in sizes]


def listed(found):
    return [keys[:count].tolist() for keys, count in zip(found.keys, found.counts, strict=True)]


def assert_same(ours, theirs):
    for field in ("keys", "opens", "cuts"):
        assert getattr(ours, field).tolist() == getattr(theirs, field).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_ages_and_baselines_equal_plain_loops(seed):
    random = np.random.default_rng(seed)
    past, ranked = histories(users := drawn(random, 12)), random.permutation(14) - 8
    ages = [len(user) - 1 - i for user in users for i, basket in enumerate(user) for _ in basket]
    assert past.ages.tolist() == ages
    lists = [keys.tolist() for keys in past.lists()]
    unseen = [[key for key in ranked if key not in keys][:10] for keys in lists]
    assert listed(most_popular(ranked, past)) == unseen
    for keys, ours in zip(lists, listed(most_taken(past)), strict=True):
        assert [keys.count(key) for key in ours] == [n for _, n in Counter(keys).most_common(10)]


def test_equal_times_make_a_basket_but_for_a_new_users_first():
    ties, cuts = np.tile([False, True, False, True], 2), np.array([0, 4, 8])
    taken = Histories.timed(np.arange(8), ties, cuts, np.array([True, False]))
    assert taken.ages.tolist() == [2, 1, 0, 0, 1, 1, 0, 0]


def test_scores_are_the_usual_ones():
    cases, scores = Cases(Histories.nothing(2), histories([[[5, 7, 7]], [[0]]])), Scores()
    found = Found.nothing(2, 10)  # whose padding is the key 0
    found.keys[0, :2], found.scores[0, :2] = (6, 7), (2, 1)
    scores.add("way", cases, found)
    ndcg = 1 / np.log2(3) / (1 + 1 / np.log2(3))
    expected = {"hit_rate_at_10": 0.5, "ndcg_at_10": ndcg / 2, "precision_at_10": 0.05}
    assert scores.means(np.array) == ({"way": pytest.approx(expected)}, 2)


def test_many_updates_keep_all_that_was_seen_in_few_files(empty, monkeypatch):
    monkeypatch.setattr(seen, "_MOST_EVENTS", 400)
    random, keys = np.random.default_rng(0), np.arange(-20, 20)
    whole = [[] for _ in keys]
    for _ in range(40):
        chosen = random.permutation(len(keys))[: random.choice([2, 6, 40])]
        new = [[[1], *baskets] for baskets in drawn(random, len(chosen))]
        pieces = [(keys[chosen[at::2]], histories(new[at::2])) for at in (0, 1)]
        empty.commit(files=seen.Seen(empty).added(pieces))
        for user, baskets in zip(chosen, new, strict=True):
            whole[user] += baskets
        assert_same(seen.Seen(empty).of(np.append(keys, 99)), histories([*whole, []]))
    events = seen.Seen(empty).lengths(keys).sum()
    assert events / 400 <= len(seen.Seen(empty).files) < events / 150
