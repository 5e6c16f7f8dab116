"""What the harness's tasks read is in the key. Its results are those of its own transformers model."""

import json
from pathlib import Path

import pytest
import transformers
from numpy.testing import assert_allclose

from plait.errors import InputError
from plait.pipelines.evaluation.harness.task_files import TaskFiles
from plait.pipelines.metrics.evidence import Evidence
from tests.pipelines.models.twins import save_twin
from tests.pipelines.steps import jsonl
from tests.pipelines.tokenization.chats import CHATML, chat_tokenizer

ROWS = [
    {"q": "who " * n + "? ", "options": ["ab", "a cat", "é"], "gold": n % 3}
    for n in (0, 1, 2, 3, 40)
]
TASKS = {
    "choose": "output_type: multiple_choice\ndoc_to_choice: options\ndoc_to_target: gold\n"
    "metric_list: [{metric: acc}, {metric: acc_norm}]",
    "finish": "output_type: loglikelihood\ndoc_to_target: !function words.target\n"
    "metric_list: [{metric: perplexity}, {metric: acc}]",
    "read": "output_type: loglikelihood_rolling\ndoc_to_target: q\nnum_fewshot: 0\n"
    "metric_list: [{metric: bits_per_byte}]",
    "write": "output_type: generate_until\ndoc_to_target: q\nmetric_list: [{metric: exact_match}]\n"
    "generation_kwargs: {until: [a, <|im_end|>], max_gen_toks: 6, do_sample: false}\n"
    "filter_list: [{name: whole, filter: [{function: take_first}]}]",
}


@pytest.fixture
def folder(steps):
    data = steps.file("rows.jsonl", jsonl(*ROWS))
    source = f"dataset_path: json\ndataset_kwargs: {{data_files: {{test: {data}}}}}\n"
    steps.file("tasks/_common", source + "test_split: test\ndoc_to_text: q\ntag: mine")
    steps.file("tasks/words.py", "def target(doc):\n    return doc['options'][1]\n")
    steps.file("tasks/both.yaml", "group: both\ntask: [choose, {task: finish}]")
    for name, settings in TASKS.items():
        steps.file(f"tasks/{name}.yaml", f"include: _common\ntask: {name}\n{settings}")
    return steps.folder / "tasks"


def test_every_file_of_a_task_is_found(folder):
    def names(*tasks, include=folder):
        return {file.name for file in TaskFiles(tasks, include).files}

    of_one = {"finish.yaml", "_common", "words.py", "rows.jsonl"}
    assert names("finish") == names(str(folder / "finish.yaml"), include=None) == of_one
    assert names("both") == {*of_one, "both.yaml", "choose.yaml"}
    assert names("mine") == {*of_one, *(f"{name}.yaml" for name in TASKS)}
    assert not TaskFiles(["mine"], folder).has_unknown_data
    (folder / "made.yaml").write_text("task: made\ncustom_dataset: !function words.target")
    assert TaskFiles(["made"], folder).has_unknown_data
    (folder.parent / "rows.jsonl").unlink()
    with pytest.raises(InputError, match=r"finish.yaml.*no such file or folder: .*rows.jsonl"):
        names("finish")


@pytest.mark.long
def test_a_task_that_the_harness_has_is_known_by_its_data_and_a_typo_is_refused(steps, monkeypatch):
    monkeypatch.setenv("PLAIT_HOME", str(steps.folder))
    found = TaskFiles(["lambada_openai", "mmlu"], None)
    assert [name for name, _ in found.hub_data] == ["EleutherAI/lambada_openai", "cais/mmlu"]
    assert found.has_built_in and not found.files
    with pytest.raises(InputError, match="no task 'hellaswog'") as caught:
        TaskFiles(["hellaswog"], None)
    assert "hellaswag" in caught.value.hint


@pytest.mark.long
@pytest.mark.parametrize("chat", [False, True])
def test_each_answer_is_that_of_the_harnesss_own_model(steps, folder, chat, monkeypatch):
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    ids = {"vocab_size": 261, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
    twin = save_twin(saved := steps.folder / "twin", "gpt2", n_positions=96, **ids)
    chat_tokenizer(saved, chat_template=CHATML)
    model = steps.run("model.build", {"source": str(saved)})
    config = {"tasks": "mine", "include": str(folder), "shots": 1, "chat": chat}
    attached = steps.run("bench.harness", config, model=model).path / "attachments"
    ours = [json.loads(line) for line in (attached / "samples.jsonl").read_text().splitlines()]
    assert "prompts lose their start, to fit in 96 tokens" in steps.notes

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", steps.folder / "cache")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(saved)
    theirs = lm_eval.simple_evaluate(
        HFLM(twin, tokenizer=tokenizer),
        tasks=["mine"],
        num_fewshot=1,
        apply_chat_template=chat,
        bootstrap_iters=0,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
    )
    assert len(ours) == len(ROWS) * len(TASKS)
    for row in ours:
        expected = theirs["samples"][row["task"]][row["doc_id"]]
        assert row["arguments"] == json.loads(json.dumps(expected["arguments"]))
        if row["task"] == "write":
            assert row["resps"] == expected["resps"]
        else:
            assert_allclose(row["resps"], expected["resps"], rtol=1e-4)
    results, metrics = theirs["results"], steps.metrics
    assert metrics["validation/choose/accuracy_norm"] == results["choose"]["acc_norm,none"]
    assert metrics["validation/write/whole/exact_match"] == results["write"]["exact_match,whole"]
    assert_allclose(
        metrics["validation/read/bits_per_byte"], results["read"]["bits_per_byte,none"], 1e-4
    )
    low, value = (
        metrics[f"validation/finish/{n}"] for n in ("interval/perplexity_low", "perplexity")
    )
    assert low < value == pytest.approx(results["finish"]["perplexity,none"], rel=1e-3)
    evidence = Evidence.open(Path(attached, "examples.safetensors"))
    assert evidence.gaps_to(evidence)["choose/accuracy"].p == 1
