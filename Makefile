PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SYNTH_FLAX := $(BIN)/synth-flax
# Everything here runs on the CPU, and JAX and TFDS look for no cloud service.
export JAX_PLATFORMS := cpu
export NO_GCE_CHECK := true
export TPU_SKIP_MDS_QUERY := 1

.PHONY: demo test lint benchmark plan-pods plan-paper

demo: $(VENV)/.installed
	$(SYNTH_FLAX) train demo
	$(SYNTH_FLAX) generate runs/demo --prompt "The value of "

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed
	$(SYNTH_FLAX) benchmark layer

plan-pods: $(VENV)/.tpu
	set -e; for topology in v5e:4x4 v5e:16x16; do for variant in random dense dot_product; do \
	  echo "== $$topology $$variant"; \
	  $(SYNTH_FLAX) plan pod_1b --topology $$topology model.attention=$$variant; \
	done; done

plan-paper: $(VENV)/.tpu
	set -e; for name in wmt14_ende wmt14_enfr lm1b cnn_dailymail personachat c4 glue_super_glue; do \
	  echo "== $$name"; \
	  $(SYNTH_FLAX) plan paper/$$name --topology v5e:4x4; \
	done

$(VENV)/.installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "synth_flax needs Python 3.11 or newer; name one with make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt -e .
	touch $@

$(VENV)/.dev $(VENV)/.tpu: $(VENV)/.%: $(VENV)/.installed
	$(BIN)/pip install --quiet -r requirements.txt -e ".[$*]"
	touch $@
