"""`shardtune report`: its scores against transformers, sacreBLEU and mpmath, its page, and the model card."""

import json
import math
import random
import shutil
import statistics
from collections import Counter
from html.parser import HTMLParser
from types import SimpleNamespace

import mpmath
import pytest
import sacrebleu
import torch
from harness import shardtune, unwrapped
from letters import make_letters_model, stopped_after, text_rows
from mock_hub import TOKEN
from reference import edit_json, load_model, read_lines, train, write_lines
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from writable_hub import WritableHub

MARKUP = "<script>alert('x')</script>&amp;"
LEARNS = ["train.steps=40", "optimizer.lr=1e-2", "data.shuffle=true", "data.validation=0.2"]
BRIEF = ["train.steps=4", "data.validation=0.2"]


def report(run, *words, **options):
    return json.loads(shardtune("report", run, *words, "--json", **options).stdout)


def scores_of(found, side):
    return {score["name"]: score[side]["value"] for score in found["scores"]}


def column(found, side, name):
    """In the order of the file."""
    return [row[side]["scores"][name]["value"] for row in sorted(found["rows"], key=lambda row: row["sample"])]


def questions(count, seed):
    return [
        {"prompt": row["prompt"], "answer": "it is — é " + row["prompt"][0]}
        for row in text_rows(count, "prompt", seed=seed)
    ]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_letters_model(tmp_path_factory.mktemp("base"), hidden_size=48)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """An adapter that was trained with a system text, from another folder and with relative paths."""
    folder = tmp_path_factory.mktemp("tuned")
    write_lines(folder / "secret-rows.jsonl", questions(80, seed=0))
    words = [f"model={base}", "data.train=secret-rows.jsonl", "output=runs/mine", "lora.rank=8", *LEARNS]
    said = shardtune("train", *words, "data.system_prompt=Be brief", cwd=folder).stderr
    rows = questions(12, seed=7)
    rows[0] = {"prompt": MARKUP, "answer": f'"{MARKUP}'}
    return SimpleNamespace(run=folder / "runs/mine", said=said, rows=rows, file=write_lines(folder / "t,1.jsonl", rows))


@pytest.fixture
def copy(tuned, tmp_path):
    """Of that run and its data, without reports."""
    shutil.copytree(tuned.run.parents[1], tmp_path / "copy", ignore=shutil.ignore_patterns("reports"))
    return tmp_path / "copy/runs/mine"


def asked(tokenizer, prompt, system=None):
    chat = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def log_prob(model, prompt, answer):
    with torch.no_grad():
        every = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return every[range(len(answer)), answer].sum().item()


def answer_ids(tokenizer, text):
    return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]


def student_p(before, after):
    changes = [second - first for first, second in zip(before, after, strict=True)]
    t, freedom = statistics.mean(changes) / statistics.stdev(changes) * math.sqrt(len(changes)), len(changes) - 1
    return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True))


def test_answers_and_scores_are_those_of_transformers_and_sacrebleu(base, tuned):
    found = report(tuned.run, "--data", tuned.file)
    tokenizer = AutoTokenizer.from_pretrained(base)
    for side, model in {"base": load_model(base), "tuned": load_model(base, tuned.run / "adapter")}.items():
        for row in found["rows"]:
            given = tuned.rows[row["sample"]]
            prompt, wanted = asked(tokenizer, given["prompt"], "Be brief"), answer_ids(tokenizer, given["answer"])
            written = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=2 * len(wanted) + 32)
            answer = tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True).strip(" \t\r\n")
            assert row[side]["answer"] == answer and row["references"] == [
                {"label": "Expected", "text": given["answer"]}
            ]
            assert {name: score["value"] for name, score in row[side]["scores"].items()} == {
                "similarity": pytest.approx(sacrebleu.sentence_chrf(answer, [given["answer"]]).score / 100),
                "exact_match": answer == given["answer"],
                "loss": pytest.approx(-log_prob(model, prompt, wanted) / len(wanted), rel=1e-4),
            }
        assert scores_of(found, side)["loss"] == pytest.approx(statistics.mean(column(found, side, "loss")))
    for score in (found["scores"][0], found["scores"][2]):
        before, after = (column(found, side, score["name"]) for side in ("base", "tuned"))
        assert score["p_value"] == pytest.approx(student_p(before, after), rel=1e-6, abs=1e-12)
    similarities = [row["tuned"]["scores"]["similarity"]["value"] for row in found["rows"]]
    assert similarities == sorted(similarities) and found["verdict"]["name"] == "better"


def test_train_names_the_command_which_scores_the_rows_that_were_held_out(tuned, copy):
    assert "report runs/mine\n" in unwrapped(tuned.said).partition("is it better? ")[2]
    printed = shardtune("report", copy).stdout
    assert printed.startswith("The tuned model is better. On 16 rows") and max(map(len, printed.split("\n")[:-2])) <= 80
    assert printed.endswith(f"\n{copy}/reports/held-out.html\n")
    found = json.loads((copy / "reports/held-out.json").read_text())
    assert (found["shardtune_report_format"], found["data"]["seen"], found["notes"]) == (1, 0, [])
    lengths = {row["sample"]: len(row["references"][0]["text"]) + 1 for row in found["rows"]}
    for side, line in {"base": 0, "tuned": -1}.items():
        loss = statistics.fmean(column(found, side, "loss"), [lengths[sample] for sample in sorted(lengths)])
        assert loss == pytest.approx(read_lines(copy / "eval.jsonl")[line]["loss"], rel=1e-4)
    assert found["curves"]["held_out"]["step"][-1] == 40 and found["curves"]["reading"] != "too_short"

    few = report(copy, "--rows", 4, "parallel.offload=disk")
    assert (few["verdict"]["name"], few["data"]["text"]) == ("unclear", "4 of the 16 rows held out from training")
    answers = {row["sample"]: row["tuned"]["answer"] for row in found["rows"]}
    assert all(row["tuned"]["answer"] == answers[row["sample"]] for row in few["rows"])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_text_as_text(tuned, tmp_path):
    shardtune("report", tuned.run, "--data", tuned.file, "--output", tmp_path / "out.html")
    source = (tmp_path / "out.html").read_text()
    page = Page(source)
    assert {"polyline", "article"} <= page.tags and not page.tags & {"script", "link", "img", "iframe"}
    assert not page.attributes & {"src", "href"} and "url(" not in source and "@import" not in source
    assert page.text.count(MARKUP) == 2 and str(tuned.run.parent) not in source


def test_what_cannot_be_scored_fairly_is_said(base, tuned, copy, tmp_path):
    data = copy.parents[1] / "secret-rows.jsonl"
    assert "trained on 64 of these 80 rows" in report(copy, "--data", data)["notes"][0]
    write_lines(data, questions(80, seed=1))
    changed = report(copy)
    assert (changed["verdict"]["name"], changed["rows"]) == ("none", []) and "has changed" in changed["notes"][0]

    own_base = shutil.copytree(base, tmp_path / "base")
    train(own_base, data, tmp_path / "all", "train.steps=12", "optimizer.lr=0")
    bare = report(tmp_path / "all")
    assert (bare["verdict"]["title"], bare["data"]) == ("No rows were held out", None)
    assert len(bare["curves"]["training"]["step"]) == 12 and "cannot show overfitting" in bare["curves"]["text"]
    unchanged = report(tmp_path / "all", "--data", tuned.file)
    assert unchanged["verdict"]["name"] == "unclear" and {row["change"] for row in unchanged["rows"]} == {"same"}
    shutil.rmtree(own_base)
    alone = report(tmp_path / "all", "--data", tuned.file)
    assert (alone["verdict"]["name"], alone["against"]) == ("none", None) and "no longer at" in alone["notes"][0]
    assert scores_of(alone, "tuned") == scores_of(unchanged, "tuned")


def test_bad_requests_are_refused(base, tuned, copy):
    for words, message in [
        ([base], "is no run"),
        ([copy, tuned.file], "--data FILE"),
        ([copy, "--data", "absent.csv"], "absent.csv"),
        ([copy, "--output", tuned.file], "name an .html file"),
    ]:
        assert message in shardtune("report", *words, status=2).stderr
    report(copy, "--rows", 1)
    edit_json(copy / "reports/held-out.json", shardtune_report_format=2)
    assert "upgrade it" in shardtune("report", copy, status=2).stderr
    assert "goes without the run's report" in shardtune("export", copy, copy.parent / "merged").stderr


def test_the_card_has_the_summary_of_these_weights_only(base, tuned, copy, tmp_path):
    def card(name, *words):
        shardtune(*words[:-1], tmp_path / name, *words[-1])
        return (tmp_path / name / "README.md").read_text()

    assert "Evaluation" not in card("before", "export", copy, [])
    found = report(copy)
    report(copy, "--data", tuned.file)
    cards = [
        card("merged", "export", copy, []),
        card("of-folder", "merge", base, copy / "adapter", []),
        card("adapter", "export", copy, ["--format", "peft"]),
    ]
    with WritableHub(tmp_path / "hub") as hub:
        for repo, source in {"me/merged": copy, "me/adapter": copy / "adapter"}.items():
            shardtune("push", source, repo, env=hub.environment(HF_TOKEN=TOKEN))
            cards.append(hub.files(repo)["README.md"].decode())
    loss = found["scores"][2]
    for text in cards:
        assert f"| Loss | {loss['base']['text']} | {loss['tuned']['text']} | Better |" in text
        assert "held out from training" in text
        assert not [secret for secret in ("secret-rows", "t,1", "it is —", "Be brief", "/tmp") if secret in text]

    assert "Evaluation" not in card("checkpoint", "export", copy / "checkpoints/step-40", [])
    shardtune("train", "runs/mine/recipe.yaml", "train.steps=41", cwd=copy.parents[1])
    assert "Evaluation" not in card("longer", "export", copy, [])
    assert "Evaluation" not in card("longer-adapter", "export", copy, ["--format", "peft"])


def test_a_pushed_adapter_replaces_only_a_card_that_nobody_has_touched(tuned, copy, tmp_path):
    with WritableHub(tmp_path / "hub") as hub:

        def push(repo):
            said = shardtune("push", copy / "adapter", repo, "--public", env=hub.environment(HF_TOKEN=TOKEN)).stderr
            assert "adapter_config.json" in hub.files(repo)
            return hub.files(repo)["README.md"], "keeps its own README.md" in said

        report(copy, "--rows", 8)
        first, _ = push("me/new")
        report(copy)
        second, was_kept = push("me/new")
        assert b"On 8 rows" in first and b"On 16 rows" in second and not was_kept
        for number, text in enumerate([b"Mine", first.replace(b"## Eval", b"Mine.\n\n## Eval"), first + b"Mine."]):
            hub.publish(f"me/own{number}", {"README.md": text})
            assert push(f"me/own{number}") == (text, True)


def test_an_adapter_that_was_trained_further_is_not_said_to_be_held_against_its_base(tuned, copy, tmp_path):
    train(copy, copy.parents[1] / "secret-rows.jsonl", tmp_path / "further", *BRIEF, "data.system_prompt=Be brief")
    found = report(tmp_path / "further")
    assert found["against"] == "Before this run" and "base model" not in found["verdict"]["text"]
    assert scores_of(found, "base") == pytest.approx(scores_of(report(copy), "tuned"))


def test_a_report_outlives_the_data_and_a_later_one_admits_what_it_cannot_know(tuned, copy, tmp_path):
    kept = report(copy)
    (copy.parents[1] / "secret-rows.jsonl").unlink()
    assert report(copy)["against"] is None
    assert json.loads((copy / "reports/held-out.json").read_text()) == kept

    shutil.rmtree(copy / "reports")
    assert report(copy, "--data", tuned.file)["data"]["seen"] is None
    shardtune("export", copy, tmp_path / "merged")
    assert "but may also occur in the training data" in (tmp_path / "merged/README.md").read_text()


def test_a_file_may_have_the_columns_of_any_source_of_a_mix(base, tuned, tmp_path):
    rows = [{"foo": row["prompt"], "bar": row["answer"]} for row in tuned.rows]
    odd = write_lines(tmp_path / "odd.jsonl", rows)
    usual = write_lines(tmp_path / "usual.jsonl", questions(8, seed=3))
    train(base, f"[{{path: {usual}}}, {{path: {odd}, prompt: foo, answer: bar}}]", tmp_path / "run", "train.steps=2")
    found = report(tmp_path / "run", "--data", odd)
    assert found["data"]["seen"] == len(rows)
    assert scores_of(found, "tuned") == scores_of(report(tmp_path / "run", "--data", tuned.file), "tuned")


def test_a_stopped_run_is_scored_at_its_checkpoint(tuned, copy):
    stopped = stopped_after(40, copy, copy.with_name("stopped"))
    found = report(stopped)
    assert found["weights"] is None and "checkpoint of step 40" in found["notes"][0]
    assert scores_of(found, "tuned") == pytest.approx(scores_of(report(copy), "tuned"))


def test_plain_text_is_scored_by_its_loss_and_continued(base, tmp_path):
    rows = [{"text": f"{row['text']} and so on and so on"} for row in text_rows(60, "text")]
    train(base, write_lines(tmp_path / "text.jsonl", rows), tmp_path / "run", *LEARNS)
    found = report(tmp_path / "run")
    assert (list(scores_of(found, "tuned")), found["verdict"]["name"]) == (["loss"], "better")
    texts = {row["text"].replace(" ", "") for row in rows}
    assert all((row["prompt"] + row["references"][0]["text"]).replace(" ", "") in texts for row in found["rows"])
    assert any("so on" in row["tuned"]["answer"] for row in found["rows"])


def test_pairs_are_scored_by_the_margin_that_dpo_learns(base, tmp_path):
    rows = [row | {"chosen": "yes " + row["prompt"][0], "rejected": "NO"} for row in text_rows(60, "prompt")]
    train(base, write_lines(tmp_path / "pairs.jsonl", rows), tmp_path / "run", *BRIEF)
    found = report(tmp_path / "run")
    gain = scores_of(found, "tuned")["margin"] - scores_of(found, "base")["margin"]
    assert 0.1 * gain == pytest.approx(read_lines(tmp_path / "run/eval.jsonl")[-1]["reward_margin"], rel=1e-3)
    assert found["verdict"]["name"] == "better"
    assert found["rows"][0]["references"][1] == {"label": "Worse answer", "text": "NO"}


def test_kto_is_scored_by_the_gap_between_good_and_bad_answers(base, tmp_path):
    rows = [
        row | {"completion": ["NO", "yes"][i % 2], "label": bool(i % 2)}
        for i, row in enumerate(text_rows(80, "prompt"))
    ]
    data = write_lines(tmp_path / "verdicts.jsonl", rows)
    train(base, data, tmp_path / "run", "objective.name=kto", "lora.rank=4", "lora.quantize=nf4", *LEARNS)
    found = report(tmp_path / "run")
    scores = scores_of(found, "tuned")
    assert scores["margin"] == pytest.approx(scores["bad_loss"] - scores["good_loss"])
    assert found["verdict"]["name"] == "better" and not found["quantised"]
    assert {row["references"][0]["label"] for row in found["rows"]} == {"Good answer", "Bad answer"}


def test_rewards_come_from_the_run_and_its_code_runs_only_when_named(base, tmp_path):
    data = write_lines(tmp_path / "prompts.jsonl", text_rows(40, "prompt"))
    (tmp_path / "reward.sh").write_text('while read -r line; do echo "${#line}"; done\n')
    code = f"objective.reward_command=bash {tmp_path}/reward.sh"
    grpo = ["objective.name=grpo", "objective.generations=2", "objective.max_tokens=6", code]
    train(base, data, tmp_path / "run", *grpo, *BRIEF)
    logged = report(tmp_path / "run", env={"SHARDTUNE_NO_REWARD_CODE": 1})
    lines = read_lines(tmp_path / "run/eval.jsonl")
    assert scores_of(logged, "base") == {"reward": pytest.approx(lines[0]["reward"])}
    assert scores_of(logged, "tuned") == {"reward": pytest.approx(lines[-1]["reward"])}
    assert logged["curves"]["label"] == "Reward"
    assert "would run code" in shardtune("report", tmp_path / "run", "--data", data, status=2).stderr
    anew = report(tmp_path / "run", code)
    for side in ("base", "tuned"):
        assert column(anew, side, "reward") == column(logged, side, "reward")


def test_a_student_is_held_against_its_teachers_answers(base, tuned, tmp_path):
    data = write_lines(tmp_path / "prompts.jsonl", text_rows(40, "prompt"))
    distill = ["objective.name=distill", f"objective.teacher={tuned.run}", "objective.max_tokens=12"]
    train(base, data, tmp_path / "run", *distill, *BRIEF)
    found = report(tmp_path / "run")
    teacher, tokenizer = load_model(base, tuned.run / "adapter"), AutoTokenizer.from_pretrained(base)
    for row in found["rows"]:
        prompt = asked(tokenizer, row["prompt"])
        written = teacher.generate(input_ids=torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :].tolist()
        text = tokenizer.decode(written, skip_special_tokens=True).strip()
        assert row["references"] == [{"label": "The teacher's answer", "text": text}]
        loss = -log_prob(load_model(base), prompt, written) / len(written)
        assert row["base"]["scores"]["loss"]["value"] == pytest.approx(loss, rel=1e-4)


def labelled(count, seed):
    generator = random.Random(seed)
    texts = [generator.choice("aaab") * generator.randint(1, 30) + generator.choice("cdefgh") for _ in range(count)]
    return [
        {
            "text": text,
            "label": text[0] * 2,
            "size": 500.0 * (text[0] == "b"),
            "long": int(len(text) > 15),
            "b": int(text[0] == "b"),
        }
        for text in texts
    ]


@pytest.mark.parametrize("label", ["label", "size", "[b,long]"])
def test_a_new_head_is_held_against_a_constant_and_an_old_one_against_itself(base, label, tmp_path):
    rows, tested = labelled(100, seed=0), labelled(60, seed=1)
    data, file = write_lines(tmp_path / "rows.jsonl", rows), write_lines(tmp_path / "test.jsonl", tested)
    task = [f"objective.name={'regression' if label == 'size' else 'classification'}", f"data.label={label}"]
    result = train(base, data, tmp_path / "run", *task, "train.steps=60", "optimizer.lr=3e-3").folder
    found = report(tmp_path / "run", "--data", file)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(result), AutoTokenizer.from_pretrained(result)
    with torch.no_grad():
        outputs = torch.cat([model(torch.tensor([tokenizer.encode(row["text"])])).logits for row in tested])
    if label == "size":
        sizes, mean = torch.tensor([row["size"] for row in tested]), statistics.mean(row["size"] for row in rows)
        assert scores_of(found, "base")["mae"] == pytest.approx((sizes - mean).abs().mean().item())
        assert scores_of(found, "tuned")["mse"] == pytest.approx(
            (outputs[:, 0] - sizes).square().mean().item(), rel=1e-3
        )
    elif label == "label":
        ((commonest, _),) = Counter(row["label"] for row in rows).most_common(1)
        assert {row["base"]["answer"] for row in found["rows"]} == {commonest}
        wanted = torch.tensor([model.config.label2id[row["label"]] for row in tested])
        loss = torch.nn.functional.cross_entropy(outputs.double(), wanted).item()
        accuracy = (outputs.argmax(1) == wanted).double().mean().item()
        assert scores_of(found, "tuned") == pytest.approx({"accuracy": accuracy, "loss": loss}, rel=1e-3)
    else:
        wanted = torch.tensor([[row["b"], row["long"]] for row in tested]).double()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(outputs.double(), wanted).item()
        assert scores_of(found, "tuned")["loss"] == pytest.approx(loss, rel=1e-3)
    assert found["verdict"]["name"] == "better" and found["against"].startswith("Always the")

    train(result, data, tmp_path / "further", *task, "train.steps=1")
    further = report(tmp_path / "further", "--data", file)
    assert further["against"] == "Base model"
    assert scores_of(further, "base") == pytest.approx(scores_of(found, "tuned"))


def test_the_runs_of_replicas_share_a_report(base, tuned, tmp_path):
    words = [f"model={base}", f"data.train={tuned.file}", f"output={tmp_path / 'run'}", *BRIEF]
    shardtune("train", *words, "--local-replicas", 2)
    assert report(tmp_path / "run")["against"] == "Base model"
    shardtune("export", tmp_path / "run", tmp_path / "out")
    assert "| Loss |" in (tmp_path / "out/README.md").read_text()
