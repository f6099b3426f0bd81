"""Tokenizers and chat formats against tokenizers, sentencepiece and transformers, through the shared library."""

import ctypes
import importlib.util
import itertools
import json
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.reference.outside import SMOLLM2, TOKENIZERS, train_sentencepiece, train_tokenizer
from tests.support import BUILD, OUTSIDE, Case, needs_outside_data
from tests.texts import hard_strings, real_text

library = ctypes.CDLL(str(next(BUILD.glob("libphasor.*0*"))))
library.ph_tokenizer_load.restype = ctypes.c_void_p
library.ph_encode.restype = library.ph_encode_chat.restype = ctypes.POINTER(ctypes.c_int32)
error = ctypes.create_string_buffer(1024)
BOS, SPECIAL = 1, 2


class Message(ctypes.Structure):
    _fields_ = [("speaker", ctypes.c_int), ("text", ctypes.c_char_p), ("length", ctypes.c_size_t)]


class ChatOptions(ctypes.Structure):
    _fields_ = [("format", ctypes.c_char_p), ("no_think", ctypes.c_bool)]


class Ours:
    def __init__(self, path):
        self.handle = ctypes.c_void_p(library.ph_tokenizer_load(bytes(path), error))
        assert self.handle, error[4:].rstrip(b"\0")

    def call(self, function, *arguments):
        count = ctypes.c_size_t()
        ids = function(ctypes.byref(count), self.handle, *arguments, error)
        assert ids, error[4:].rstrip(b"\0")
        return ids[: count.value]

    def encode(self, text, flags):
        return self.call(library.ph_encode, text.encode(), ctypes.c_size_t(len(text.encode())), flags)

    def chat(self, messages, no_think):
        items = [
            Message(["system", "user", "assistant"].index(m["role"]), m["content"].encode(), len(m["content"].encode()))
            for m in messages
        ]
        return self.call(
            library.ph_encode_chat,
            (Message * len(items))(*items),
            len(items),
            ctypes.byref(ChatOptions(None, no_think)),
        )


class Tokenizers(Case):
    def compare(self, path, count=10000):
        ours, theirs = Ours(path), Tokenizer.from_file(str(path))
        for i, text in enumerate([*hard_strings(count), real_text()[:30000]]):
            theirs.encode_special_tokens = i % 4 == 0  # which, despite its name, keeps them as text
            self.assertEqual(
                ours.encode(text, 0 if i % 4 == 0 else SPECIAL),
                theirs.encode(text, add_special_tokens=False).ids,
                ascii(text),
            )
        self.assertEqual(ours.encode("a", BOS), theirs.encode("a").ids)

    def test_smollm2(self):
        self.compare(SMOLLM2 / "tokenizer.json")

    def test_each_pipeline(self):
        for name in TOKENIZERS:
            with self.subTest(name):
                self.compare(self.file(train_tokenizer(name, 2500).to_str()))

    def test_rarer_settings(self):
        changes = [
            ("metaspace", lambda file: file["pre_tokenizer"].update(prepend_scheme="always", split=True)),
            ("metaspace", lambda file: file["model"].update(byte_fallback=False)),
            ("prepend", lambda file: file["model"].update(byte_fallback=False, fuse_unk=False)),
            ("prepend", lambda file: [token.update(normalized=True) for token in file["added_tokens"]]),
            ("gpt2", lambda file: file["pre_tokenizer"].update(add_prefix_space=True)),
            ("qwen", lambda file: file["model"].update(merges=[" ".join(pair) for pair in file["model"]["merges"]])),
        ]
        for i, (name, change) in enumerate(changes):
            file = json.loads(train_tokenizer(name, 1000).to_str())
            change(file)
            with self.subTest(i):
                self.compare(self.file(json.dumps(file)), 2000)

    def test_every_character(self):
        path = self.file(train_tokenizer("qwen", 1000).to_str())
        text = "".join(f"a{chr(c)}\u0323 " for c in range(0x32000) if not 0xD800 <= c < 0xE000)
        self.assertTrue(Ours(path).encode(text, 0) == Tokenizer.from_file(str(path)).encode(text).ids)

    def compare_sentencepiece(self, path):
        ours, theirs = Ours(path), sentencepiece.SentencePieceProcessor(str(path))
        for text in [*hard_strings(10000), real_text()[:30000]]:
            self.assertEqual(ours.encode(text, 0), theirs.encode(text), ascii(text))

    def test_a_sentencepiece_model(self):
        path, texts = self.path(), iter(hard_strings(3000, 1))
        train_sentencepiece(path, sentence_iterator=texts, vocab_size=2000, user_defined_symbols=["<think>", "▁▁▁"])
        self.compare_sentencepiece(path)

    @needs_outside_data
    def test_the_llama2_model(self):
        self.compare_sentencepiece(OUTSIDE / "vocab" / "llama2-tokenizer.model")


class ChatFormats(Case):
    """The trl package carries copies of the models' own templates."""

    def compare(self, folder, tokenizer):
        ours = Ours(folder)
        turns = [" Hi there \n", "<think>\nhm\n</think>\n\n Hello! ", "\nAnd 2+2?", "\n4", "好 "]
        for system, count, no_think in itertools.product(
            [None, " Be brief. ", "", "Be /no_think short", "/system_override Hm"], [1, 3, 5], [False, True]
        ):
            messages = [] if system is None else [{"role": "system", "content": system}]
            messages += [
                {"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(turns[:count])
            ]
            if (system is not None and "System role not supported" in tokenizer.chat_template) or (
                no_think and "enable_thinking" not in tokenizer.chat_template
            ):
                continue
            want = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, enable_thinking=not no_think, return_dict=False
            )
            got = ours.chat(messages, no_think)
            self.assertEqual(tokenizer.decode(got), tokenizer.decode(want))
            self.assertEqual(got, want, messages)

    def test_smollm2(self):
        template = json.loads((SMOLLM2 / "tokenizer_config.json").read_text())["chat_template"]
        self.compare(
            SMOLLM2, PreTrainedTokenizerFast(tokenizer_file=str(SMOLLM2 / "tokenizer.json"), chat_template=template)
        )

    def test_each_family(self):
        templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
        families = [
            (
                "qwen",
                ["<|im_start|>", "<|im_end|>"],
                "qwen2 qwen2_5 qwen3 qwen3_instruct_2507 qwen3_thinking_2507 smollm2 smollm3",
            ),
            ("llama3", ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], "llama3 llama3_1 llama3_2"),
            ("gemma", ["<start_of_turn>", "<end_of_turn>"], "gemma gemma3"),
            ("prepend", ["<|system|>", "<|assistant|>", "<|end|>"], "phi3 phi3_5 tinyllama"),
            ("metaspace", [], "mistral"),
            ("metaspace", ["[INST]", "[/INST]"], "mistral_7b_v0_3"),
        ]
        for pipeline, specials, names in families:
            tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=train_tokenizer(pipeline, 1000, specials), bos_token="<s>", eos_token="</s>"
            )
            for name in names.split():
                with self.subTest(name):
                    tokenizer.chat_template = (templates / f"{name}.jinja").read_text()
                    tokenizer.save_pretrained(folder := self.path())
                    self.compare(folder, tokenizer)
