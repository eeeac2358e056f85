"""The MovieLens example: its reader, its features, and a run from end to end."""

import re
import sys
from dataclasses import replace

import pytest
import torch

import movielens
from recommender.bags import Bags
from recommender.data import DataError, Ratings
from recommender.features import FEATURE_TABLES, HISTORY_LENGTH, Features
from recommender.reader import read_movielens
from recommender.synthetic import synthetic_ratings
from recommender.training import area_under_curve, hold_out

MOVIES = """\
movieId,title,genres
7,"Lantern, The (1999)",Drama|Sci-Fi
1200,"Café ""Zéro"" (2004)",Comedy
30,Paper Boats (2011),Sci-Fi
"""
RATINGS = """\
userId,movieId,rating,timestamp
5,7,4.0,1000000000
5,1200,2.5,1000000060
9,30,0.5,1200000000
"""


def write_folder(folder, movies=MOVIES, ratings=RATINGS, encoding="utf-8"):
    (folder / "movies.csv").write_bytes(movies.encode(encoding))
    (folder / "ratings.csv").write_bytes(ratings.encode(encoding))
    return folder


def as_lists(indices, offsets):
    return [bag.tolist() for bag in indices.split(offsets.diff().tolist())]


def assert_is_the_sample(ratings):
    assert ratings.users.tolist() == [0, 0, 1]
    assert ratings.movies.tolist() == [0, 2, 1]
    assert ratings.stars.tolist() == [4.0, 2.5, 0.5]
    assert ratings.seconds.tolist() == [1000000000, 1000000060, 1200000000]
    assert as_lists(*ratings.movie_genres.packed()) == [[1, 2], [2], [0]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_reads_with_and_without_a_byte_order_mark(tmp_path, encoding):
    assert_is_the_sample(read_movielens(write_folder(tmp_path, encoding=encoding)))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    with pytest.raises(DataError, match=r"movies\.csv: the text is not UTF-8"):
        read_movielens(write_folder(tmp_path, encoding=encoding))


def reversed_rows(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *reversed(rows)])


RESAVED = {
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "old Mac line ends": lambda text: text.replace("\n", "\r"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "title above the header": lambda text: "Export of Monday,,\n\n" + text,
    "blank rows": lambda text: text.replace("\n", "\n,,\n\n"),
    "empty last column": lambda text: text.replace("\n", ",\n"),
    "added first column": lambda text: re.sub(r"(?m)^(?=.)", "note,", text),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "retyped header": lambda text: text.replace("movieId", '"Movie ID"'),
    "retyped genre": lambda text: text.replace("|Sci-Fi", " | sci fi."),
    "rows in another order": reversed_rows,
    "thousands separators": lambda text: text.replace("1000000060", '"1,000,000,060"'),
    "ids with decimals": lambda text: text.replace("1200,", "1200.0,"),
    "stars without decimals": lambda text: text.replace("4.0", "4"),
    "stars with an exponent": lambda text: text.replace("0.5", "5.00E-01"),
}


@pytest.mark.parametrize("change", RESAVED)
def test_a_resaved_file_gives_the_same_ratings(tmp_path, change):
    resave = RESAVED[change]
    assert_is_the_sample(read_movielens(write_folder(tmp_path, resave(MOVIES), resave(RATINGS))))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("ratings", "rating,", "score,", "ratings.csv:1: no column named rating"),
        ("ratings", "timestamp", "timestamp,Rating", "ratings.csv:1: more than one column"),
        ("ratings", "2.5", "n/a", "ratings.csv:3: rating 'n/a' is not a number of stars"),
        ("ratings", "2.5", "25", "ratings.csv:3: rating '25' is not a number of stars"),
        ("ratings", "2.5", "2,5", "ratings.csv:3: expected 4 cells, found 5"),
        ("ratings", ",2.5,1000000060", "", "ratings.csv:3: expected 4 cells, found 2"),
        ("ratings", "1200000000", "1.2E+09", "ratings.csv:4: timestamp '1.2E+09' is not a whole"),
        ("ratings", "9,30", "\n\n9,31", "ratings.csv:6: movieId '31' is not in movies.csv"),
        ("ratings", RATINGS.partition("\n")[2], "", "ratings.csv: there are no ratings"),
        ("ratings", RATINGS, "", "ratings.csv:1: the file is empty"),
        ("movies", "genres", "kinds", "movies.csv:1: no column named genres"),
        ("movies", "Paper", '"Paper', "movies.csv:4: unexpected end of data; check the quotes"),
        ("movies", "30,", "7,", "movies.csv:4: movieId 7 was listed before"),
        ("movies", MOVIES.partition("\n")[2], "", "movies.csv: there are no movies"),
    ],
)
def test_a_fault_is_reported_with_file_and_line(tmp_path, file, old, new, message):
    texts = {"movies": MOVIES, "ratings": RATINGS}
    texts[file] = texts[file].replace(old, new)
    with pytest.raises(DataError, match=re.escape(message)):
        read_movielens(write_folder(tmp_path, **texts))


def bags_of(feature, features, samples):
    bags = as_lists(*features.batch(torch.tensor(samples)))
    return bags[list(FEATURE_TABLES).index(feature) * len(samples) :][: len(samples)]


def test_a_history_holds_the_users_earlier_training_movies():
    ratings = Ratings(
        users=torch.tensor([1, 0, 0, 0, 1, 0]),
        movies=torch.arange(6),
        stars=torch.ones(6),
        seconds=torch.tensor([10, 40, 20, 30, 50, 60]),
        movie_genres=Bags.from_lists([[]] * 6),
    )
    features = Features(ratings, training=torch.tensor([0, 1, 2, 4]))
    assert bags_of("history", features, range(6)) == [[], [2], [], [2], [0], [2, 1]]


def test_a_history_is_of_limited_length():
    ratings = synthetic_ratings(count=200, user_count=2)
    features = Features(ratings, training=torch.arange(200))
    assert max(map(len, bags_of("history", features, range(200)))) == HISTORY_LENGTH


def test_no_feature_depends_on_the_stars():
    ratings = synthetic_ratings(count=500, user_count=10, movie_count=40)
    training, _ = hold_out(ratings)
    with_stars, without = (
        Features(each, training).batch(torch.arange(500))
        for each in (ratings, replace(ratings, stars=torch.zeros(500)))
    )
    assert as_lists(*with_stars) == as_lists(*without)


def test_a_fifth_is_held_out_and_never_trained_on():
    training, held_out = hold_out(synthetic_ratings(count=100))
    assert len(held_out) == 20
    assert sorted([*training.tolist(), *held_out.tolist()]) == list(range(100))


def test_area_under_curve_counts_a_tie_as_half():
    scores = torch.tensor([0.9, 0.5, 0.5, 0.1, 0.2])
    liked = torch.tensor([True, True, False, True, False])
    assert area_under_curve(scores, liked) == (2 + 1.5 + 0) / 6


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["movielens.py", *map(str, arguments)])
    movielens.main()


def test_the_example_learns_synthetic_ratings(monkeypatch, capsys):
    run_example(monkeypatch, "--epochs", 2)
    printed = capsys.readouterr().out
    assert re.search(r"Back end: \w+", printed)
    assert re.search(r"[\d,]+ samples per second", printed)
    assert float(re.search(r"AUC .*: ([\d.]+)", printed)[1]) > 0.78
    served = re.findall(r"(?m)^(?:fp|int)\d+ +([\d,]+) +([\d.]+) +([\d.]+)$", printed)
    sizes, aucs, overlaps = (
        [float(n.replace(",", "")) for n in own] for own in zip(*served, strict=True)
    )
    assert (len(sizes), sizes) == (5, sorted(sizes, reverse=True))
    assert min(aucs) > 0.75
    assert overlaps[2] > 0.95 > overlaps[4]  # of 8 bits and of 2


def test_a_missing_file_ends_with_a_message(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*movies\.csv: No such file"):
        run_example(monkeypatch, tmp_path)


def test_too_few_ratings_end_with_a_message(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="error: too few ratings"):
        run_example(monkeypatch, write_folder(tmp_path))
