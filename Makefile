# make            ./run and libphasor.a       make test             the offline tests
# make demo       a story from the bundled model   make test-reference   live comparisons with transformers
# make chat       download SmolLM2, and chat  make install          PREFIX and DESTDIR as usual
#
# CC=clang, OPENMP=0 and CFLAGS work as expected. BUILD=dir keeps a second build apart, in dir.

CFLAGS ?= -O2
BUILD ?= build
PREFIX ?= /usr/local
PYTHON ?= python3
OBJCOPY ?= objcopy
VERSION := $(shell sed -n 's/.*define PH_VERSION "\(.*\)"/\1/p' model.h)
TARGET := $(shell $(CC) -dumpmachine)
OUT := $(if $(filter build,$(BUILD)),.,$(BUILD))
IS_APPLE := $(findstring apple,$(TARGET))
SHARED := $(if $(IS_APPLE),libphasor.0.dylib,libphasor.so.0)
SHARED_LINK := $(subst .0,,$(SHARED))

# Build in parallel, unless a goal needs the terminal's input or must not race with the others.
MAKEFLAGS += $(if $(filter chat clean,$(MAKECMDGOALS)),,-j$(shell getconf _NPROCESSORS_ONLN))

# Apple's compiler comes without OpenMP.
OPENMP ?= $(shell echo 'int main(void){}' | $(CC) -fopenmp -include omp.h -x c - -o /dev/null 2>/dev/null && echo 1 || echo 0)
OPENMP_FLAG := $(if $(filter 0,$(OPENMP)),,-fopenmp)

# Without contraction a * b + c rounds the same way in every copy of a loop, which "same bits" needs.
LANGUAGE = -std=c11 -D_GNU_SOURCE -I. -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wno-missing-field-initializers
COMPILE = $(CC) $(LANGUAGE) $(OPENMP_FLAG) -fPIC -fvisibility=hidden $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) $(CFLAGS) $(LDFLAGS) $(OPENMP_FLAG)

ISAS := $(if $(filter x86_64%,$(TARGET)),avx512 avx2) $(if $(filter aarch64% arm64%,$(TARGET)),neon) portable
FLAGS_avx512 = -mavx512f -mavx512vl -mavx512bw -mavx512dq -mavx512vnni -mavx512bf16 -mfma -mprfchw
FLAGS_avx2 = -mavx2 -mfma -mf16c
FLAGS_neon = -march=armv8.2-a+dotprod

ENGINE_SOURCES := $(filter-out run.c,$(wildcard *.c)) $(wildcard base/*.c formats/*.c text/*.c) kernels/choose.c
ENGINE := $(ISAS:%=$(BUILD)/kernels/%.o) $(ENGINE_SOURCES:%.c=$(BUILD)/%.o)
PROGRAM := $(patsubst %.c,$(BUILD)/%.o,run.c $(wildcard commands/*.c study/*.c))

all: $(OUT)/run $(OUT)/libphasor.a
shared: $(BUILD)/$(SHARED)

$(OUT)/run: $(ENGINE) $(PROGRAM)
	$(LINK) $^ -lm -o $@

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) -I$(BUILD) -MMD -MP -c $< -o $@

$(ISAS:%=$(BUILD)/kernels/%.o): $(BUILD)/kernels/%.o: kernels/kernels.c
	@mkdir -p $(@D)
	$(COMPILE) $(KERNEL_CFLAGS) -DISA_$* $(FLAGS_$*) -MMD -MP -c $< -o $@

# These have hot loops in plain C, which gcc's -O2 would leave scalar.
$(BUILD)/rope.o $(BUILD)/attention.o $(BUILD)/forward.o: LANGUAGE += -ftree-vectorize

$(BUILD)/study/page.o: $(BUILD)/report.inc
$(BUILD)/report.inc: study/report.html
	@mkdir -p $(@D)
	od -An -v -tu1 $< | sed 's/[0-9][0-9]*/&,/g' > $@

# Linked into one object first, so that every name but the ph_ ones can be made local.
$(OUT)/libphasor.a: $(ENGINE)
	$(CC) -r -nostdlib $^ -o $(BUILD)/phasor.o
	$(if $(IS_APPLE),,$(OBJCOPY) --localize-hidden $(BUILD)/phasor.o)
	rm -f $@ && $(AR) rcs $@ $(BUILD)/phasor.o

$(BUILD)/$(SHARED): $(ENGINE)
	$(LINK) -shared $(if $(IS_APPLE),-install_name @rpath/$(SHARED),-Xlinker -soname=$(SHARED)) $^ -lm -o $@

# ---- Trying it

demo: $(OUT)/run
	@$(OUT)/run models/tales.gguf -t 0.7 -i "Once upon a time"

CHAT_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
CHAT_FOLDER := downloads/$(notdir $(CHAT_MODEL))
HF_ENDPOINT ?= https://huggingface.co

download: # one file after another, so that their progress bars do not mix
	@mkdir -p $(CHAT_FOLDER) && cd $(CHAT_FOLDER) && \
	for file in config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors; do \
	    test -f $$file || { echo "Downloading $$file" >&2 && \
	        curl --fail --location --retry 3 --progress-bar --continue-at - --output $$file.part \
	            $(HF_ENDPOINT)/$(CHAT_MODEL)/resolve/main/$$file && mv $$file.part $$file; } || exit 1; \
	done

chat: $(OUT)/run download
	@$(OUT)/run chat $(CHAT_FOLDER) -t 0.4

# ---- Testing

$(BUILD)/unit: $(patsubst %.c,$(BUILD)/%.o,$(wildcard tests/unit/*.c) study/reference.c) $(ENGINE)
	$(LINK) $^ -lm -pthread -o $@

# These replace the allocator's names, so that a test can make any one allocation fail.
$(BUILD)/allocations: tests/allocations.c $(ENGINE_SOURCES) $(ISAS:%=$(BUILD)/kernels/%.o)
	$(COMPILE) $(LDFLAGS) -O0 -Dcalloc=test_calloc -Drealloc=test_realloc -Dfree=test_free $^ -lm -o $@

test: all $(BUILD)/unit $(BUILD)/allocations
	PHASOR_RUN=$(OUT)/run PHASOR_BUILD=$(BUILD) $(PYTHON) -m tests $(TESTS)

ENVIRONMENT ?= build/python
$(ENVIRONMENT)/ready: tests/reference/requirements.txt
	tools/make_environment.sh $(ENVIRONMENT) && touch $@

test-reference: all shared $(BUILD)/unit download $(ENVIRONMENT)/ready
	PHASOR_RUN=$(OUT)/run PHASOR_BUILD=$(BUILD) PATH="$(abspath $(ENVIRONMENT))/bin:$$PATH" python -m tests --reference $(TESTS)

# tools/fuzz.py builds this, with clang and the flags that libFuzzer needs.
$(BUILD)/fuzz: $(BUILD)/tests/fuzz.o $(ENGINE) $(filter $(BUILD)/commands/%,$(PROGRAM))
	$(LINK) -fsanitize=fuzzer $^ -lm -o $@

# ---- Installing

ROOT = $(DESTDIR)$(PREFIX)
INSTALLED = bin/phasor lib/libphasor.a lib/$(SHARED) lib/$(SHARED_LINK) lib/pkgconfig/phasor.pc include/phasor/model.h \
            include/phasor/rope.h share/phasor/tales.gguf share/man/man1/phasor.1

install: all shared
	for folder in $(sort $(dir $(INSTALLED))); do mkdir -p "$(ROOT)/$$folder" || exit 1; done
	install -m 755 $(OUT)/run "$(ROOT)/bin/phasor"
	install -m 644 $(OUT)/libphasor.a $(BUILD)/$(SHARED) "$(ROOT)/lib"
	ln -sf $(SHARED) "$(ROOT)/lib/$(SHARED_LINK)"
	install -m 644 model.h rope.h "$(ROOT)/include/phasor"
	install -m 644 models/tales.gguf "$(ROOT)/share/phasor"
	sed 's|@PREFIX@|$(PREFIX)|g; s|@VERSION@|$(VERSION)|' docs/phasor.1 > "$(ROOT)/share/man/man1/phasor.1"
	printf '%s\n' 'prefix=$(PREFIX)' 'Name: phasor' 'Description: A minimal LLaMA-style inference engine' 'Version: $(VERSION)' \
	    'Cflags: -I"$${prefix}/include/phasor"' 'Libs: -L"$${prefix}/lib" -lphasor' 'Libs.private: $(OPENMP_FLAG) -lm' > "$(ROOT)/lib/pkgconfig/phasor.pc"

uninstall:
	for file in $(INSTALLED); do rm -f "$(ROOT)/$$file"; done
	for folder in include/phasor share/phasor; do test ! -d "$(ROOT)/$$folder" || rmdir "$(ROOT)/$$folder" || true; done

dist:
	git archive --prefix=phasor-$(VERSION)/ --output=phasor-$(VERSION).tar.gz HEAD

clean:
	rm -rf $(filter-out $(ENVIRONMENT),$(wildcard $(BUILD)/*)) $(OUT)/run $(OUT)/libphasor.a

.PHONY: all shared demo download chat test test-reference install uninstall dist clean
.DELETE_ON_ERROR:
-include $(wildcard $(BUILD)/*.d $(BUILD)/*/*.d $(BUILD)/*/*/*.d)
