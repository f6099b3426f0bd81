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
MAKEFLAGS += -j$(shell getconf _NPROCESSORS_ONLN)

# Apple's compiler comes without OpenMP.
OPENMP ?= $(shell echo 'int main(void){}' | $(CC) -fopenmp -include omp.h -x c - -o /dev/null 2>/dev/null && echo 1 || echo 0)
OPENMP_FLAG := $(if $(filter 0,$(OPENMP)),,-fopenmp)

# Without contraction a * b + c rounds the same way in every copy of a loop, which "same bits" needs.
LANGUAGE = -std=c11 -D_GNU_SOURCE -I. -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wno-missing-field-initializers
COMPILE = $(CC) $(LANGUAGE) $(OPENMP_FLAG) -fPIC -fvisibility=hidden $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) $(CFLAGS) $(LDFLAGS) $(OPENMP_FLAG)

ISAS := $(if $(filter x86_64%,$(TARGET)),avx512 avx2) $(if $(filter aarch64% arm64%,$(TARGET)),neon) portable
FLAGS_avx512 = -mavx512f -mavx512vl -mavx512bw -mavx512dq -mavx512vnni -mavx512bf16 -mfma
FLAGS_avx2 = -mavx2 -mfma -mf16c
FLAGS_neon = -march=armv8.2-a+dotprod

ENGINE_SOURCES := $(filter-out run.c,$(wildcard *.c)) $(wildcard base/*.c formats/*.c text/*.c) kernels/choose.c
ENGINE := $(ISAS:%=$(BUILD)/kernels/%.o) $(ENGINE_SOURCES:%.c=$(BUILD)/%.o)
PROGRAM := $(patsubst %.c,$(BUILD)/%.o,run.c $(wildcard commands/*.c study/*.c))

all: $(OUT)/run

$(OUT)/run: $(ENGINE) $(PROGRAM)
	$(LINK) $^ -lm -o $@

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) -MMD -MP -c $< -o $@

$(ISAS:%=$(BUILD)/kernels/%.o): $(BUILD)/kernels/%.o: kernels/kernels.c
	@mkdir -p $(@D)
	$(COMPILE) -DISA_$* $(FLAGS_$*) -MMD -MP -c $< -o $@

-include $(wildcard $(BUILD)/*.d $(BUILD)/*/*.d)
