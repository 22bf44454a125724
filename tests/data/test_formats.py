"""Small files written in the layout of each public log."""

import gzip
import json

from recsys.data.ingest import prepare
from tests.data.logs import T0, feature, prepared, saved, table

TIMES = range(T0, T0 + 20)


def folder_of(tmp_path, files):
    folder = tmp_path / "download"
    folder.mkdir(exist_ok=True)
    for name, lines in files.items():
        content = ("\n".join(lines) + "\n").encode("latin-1" if name.endswith(".dat") else "utf-8")
        saved(folder / name, gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def test_movielens_in_both_layouts(tmp_path):
    ratings = [f"{t % 2},1,{t % 5 + 1},{t}" for t in TIMES]
    files = {
        "ratings.csv": ["userId,movieId,rating,timestamp", *ratings],
        "movies.csv": ["movieId,title,genres", '1,"Été: One, The",Drama|War'],
        "tags.csv": ["userId,movieId,tag,timestamp", f"1,1,long,{T0}"],
    }
    folder = folder_of(tmp_path, files)
    csv = prepared(tmp_path, folder, format="movielens")
    files = {
        "ratings.dat": [line.replace(",", "::") for line in ratings],
        "movies.dat": ["1::Été: One, The::Drama|War"],
        "users.dat": ["0::F::1::10::48067", "1::M::56::16::02460"],
    }
    dat = prepared(tmp_path, str(folder_of(tmp_path, files) / "*.dat"), format="movielens")
    assert table(csv).equals(table(dat))
    assert table(csv).sort("timestamp")["label"][:5].to_list() == [1, 1, 1, 2, 2]
    assert feature(csv, "category", 1) == feature(dat, "category", 1) == ["Drama", "War"]
    assert dat.schema.user_features["gender"] == 3
    papers = prepared(tmp_path, folder / "ratings.dat", format="movielens", leave_one_out=True)
    assert papers.schema.labels == ()


def test_kuairand(tmp_path):
    header = "user_id,video_id,date,time_ms,is_click,is_like,play_time_ms,duration_ms,tab"
    rows = [f"0,4,20231114,{t}000,{t % 2},0,500,1000,1" for t in TIMES]
    files = {
        "log_standard_1_pure.csv": [header, *rows[:10], rows[0]],
        "log_standard_2_pure.csv": [header, *rows[10:]],
        "video_features_basic_pure.csv": ["video_id,author_id,tag", '4,77.0,"39,9"'],
        "video_features_statistic_pure.csv": ["video_id,like_cnt", "4,1"],
        "user_features_pure.csv": ["user_id,fans_range", '0,"[100,1k)"'],
    }
    dataset = prepared(tmp_path, folder_of(tmp_path, files), format="kuairand")
    assert table(dataset)["completion"].to_list() == [11] * 20
    assert (feature(dataset, "category", 4), feature(dataset, "author_id", 4)) == (
        ["39", "9"],
        ["77"],
    )
    assert set(dataset.schema.item_features) == {"author_id", "category"}
    assert dataset.schema.user_features == {"fans_range": 2}

    posted = {"user_id": 0, "item_id": 4, "timestamp": T0 + 20, "label": 1, "event_id": "e"}
    (served := tmp_path / "served").mkdir()
    saved(served / "0.jsonl", json.dumps(posted))
    dataset = prepare(served, dataset.path, append=True)
    assert dataset.histories.codes["label"][dataset.find_events(["e"])].tolist() == [2]


def test_taobao(tmp_path):
    rows = [f"1,{t % 3},8{t % 3},{'buy' if t % 4 == 0 else 'pv'},{t}" for t in TIMES]
    folder = folder_of(tmp_path, {"UserBehavior.csv": rows})
    dataset = prepared(tmp_path, folder, format="taobao", labels="action=buy")
    assert table(dataset).sort("timestamp")["label"][:5].to_list() == [2, 1, 1, 1, 2]
    assert feature(dataset, "category", 2) == ["82"]


def test_alimama(tmp_path):
    header = "user,time_stamp,adgroup_id,pid,nonclk,clk"
    files = {
        "raw_sample.csv": [header, *(f"5,{t},1,4_1,{1 - t % 2},{t % 2}" for t in TIMES)],
        "behavior_log.csv": ["user,time_stamp,btag,cate,brand", f"5,{T0 - 9},pv,64,95"],
        "ad_feature.csv": ["adgroup_id,cate_id,brand,price", "1,64,NULL,170.0"],
        "user_profile.csv": ["userid,new_user_class_level ", "5,3"],
    }
    dataset = prepared(tmp_path, folder_of(tmp_path, files), format="alimama")
    assert (dataset.meta.events, len(dataset.rows("train"))) == (21, 16)
    assert feature(dataset, "category", "64/95") == feature(dataset, "category", 1) == ["64"]
    assert feature(dataset, "author_id", 1) == []
    assert "nonclk" not in dataset.schema.event_features


def test_amazon(tmp_path):
    reviews = [{"reviewerID": "A", "asin": "007", "unixReviewTime": t} for t in TIMES]
    reviews[3] |= {"overall": 5.0, "style": {"Size:": "7"}}
    about = {"asin": "007", "category": ["Arts, Music", "Jazz"], "brand": "B", "also_buy": ["1"]}
    files = {"Music_5.json": map(json.dumps, reviews), "meta_Music.json.gz": [json.dumps(about)]}
    dataset = prepared(tmp_path, folder_of(tmp_path, files), format="amazon")
    assert feature(dataset, "category", "007") == ["Arts, Music", "Jazz"]
    assert set(dataset.schema.item_features) == {"author_id", "category"}
