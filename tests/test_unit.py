"""The C tests in tests/unit, on the models that they need."""

import hashlib
import json
import struct
from array import array

from tests.cases import AWKWARD, ORIGINAL, YARN, model_for
from tests.models import BLOCKS, Model
from tests.support import BUILD, EMULATOR, ROOT, Case

WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 45,
}


class Unit(Case):
    def unit(self, *arguments):
        result = self.succeed([*EMULATOR, BUILD / "unit", *arguments])
        self.assertEqual(result.stderr, b"")
        return result.stdout

    def test_rope_values(self):
        self.unit("rope")

    def test_kernel_corners(self):
        self.unit("kernels")

    def test_sampling(self):
        self.unit("sampling")

    def test_threads_help_a_slow_one_and_do_each_item_once(self):
        self.unit("dealing")

    def test_cpu_quotas(self):
        self.unit("quotas", self.path("cpu.max"))

    def test_each_instruction_set_on_awkward_floats(self):
        shapes = [
            AWKWARD,
            {
                "hidden_size": 19,
                "intermediate_size": 33,
                "num_attention_heads": 5,
                "num_key_value_heads": 1,
                "head_dim": 6,
                "vocab_size": 31,
            },
            {"hidden_size": 45, "intermediate_size": 7, "num_attention_heads": 2, "head_dim": 74, "vocab_size": 65},
        ]
        for shape, type in zip(shapes * 2, ["f32", "f16", "bf16", "bf16", "f32", "f16"]):
            with self.subTest(shape=shape, type=type):
                self.unit("agreement", Model(**shape | {"num_hidden_layers": 1}).folder(self.path(), type))

    def test_each_instruction_set_on_each_weight_type(self):
        model = Model(**WIDE)
        for types in [*([type] for type in BLOCKS), ["q6_k", "f16", "q4_k", "q5_0", "bf16"]]:
            with self.subTest(types):
                self.unit("agreement", model.gguf(self.path(), types))

    def test_each_instruction_set_on_llama2c_int8(self):
        for hidden, group in (96, 64), (172, 4), (128, 32):
            with self.subTest(hidden=hidden, group=group):
                self.unit("agreement", Model(intermediate_size=hidden, num_hidden_layers=1).bin(self.path(), 2, group))

    def test_each_weight_type_unpacks_as_the_gguf_package_does(self):
        stored, model = json.loads((ROOT / "tests/data/references.json").read_text())["unpacked"], Model(**WIDE)
        for type in BLOCKS:
            values = array("f", (x + 0.0 for x in array("f", self.unit("weights", model.gguf(self.path(), [type])))))
            self.assertEqual(hashlib.sha256(values.tobytes()).hexdigest(), stored[type], type)

    def test_threads_batches_and_observers_change_no_bit(self):
        self.unit("same-bits", Model().gguf(self.path(), ["q8_0", "bf16", "q4_0"]))
        self.unit("same-bits", model_for("gemma3-nested").folder(self.path()))

    def test_a_refused_call_changes_nothing(self):
        self.unit("misuse", Model().folder(self.path()))

    def test_threads_share_a_model(self):
        self.assertEqual(self.unit("shared-model", Model().folder(self.path(), "f16")), b"")

    def test_a_window_equals_a_fresh_pass_over_the_survivors(self):
        for changes in {}, {"rope_scaling": YARN}, {"model_type": "mistral", "sliding_window": 30}:
            with self.subTest(changes):
                self.unit("window", Model(num_hidden_layers=1, **changes).folder(self.path()))

    def test_longrope_runs_the_sequence_again(self):
        scaling = {"rope_type": "longrope", ORIGINAL: 16, "short_factor": [1] * 4, "long_factor": [1, 2, 4, 8]}
        model = Model(rope_scaling=scaling).folder(self.path())
        self.unit("longrope", model)
        self.assertAlmostEqual(self.json("info", model)["rope"][0]["amplitude"], 1.224745, 6)

    def test_offsets_past_32_bits(self):
        dim, hidden, layers, path = 4096, 16384, 33, self.path()
        end_of_up = 28 + 4 * dim * (32 + layers * (2 + 4 * dim + 3 * hidden))
        with open(path, "wb") as file:
            file.write(struct.pack("<7i", dim, hidden, layers, 32, 32, 32, 8))
            file.seek(end_of_up - 4)
            file.write(struct.pack("<f", 42))
            file.truncate(end_of_up + 4 * (dim + 8 * 128))
        self.assertEqual(list(array("f", self.unit("weights", path))), [0] * (dim - 1) + [42])

    def test_each_failed_allocation_is_reported_and_leaks_nothing(self):
        byte_level = Model(vocab_size=352).folder(self.path(), shards=2)
        (byte_level / "tokenizer.json").write_text((ROOT / "tests/data/qwen.json").read_text())
        (byte_level / "tokenizer_config.json").write_text('{"chat_template": "<|im_start|><|im_end|>"}')
        models = (
            [model_for("phi3-longrope").folder(self.path())],
            [Model().gguf(self.path()), "q8_0"],
            [Model().bin(self.path())],
            [byte_level],
        )
        for arguments in models:
            result = self.succeed([*EMULATOR, BUILD / "allocations", *arguments])
            self.assertGreater(int(result.stdout), 50)
            self.assertEqual(result.stderr, b"")
