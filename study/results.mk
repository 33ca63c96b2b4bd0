# The studies in docs/results.md that take hours. Run a target again, and it resumes.
# That page lists the files that DATA must hold.
DATA ?= $(or $(SYNTH_FLAX_DATA),$(error set DATA to the folder that docs/results.md describes))
RESULTS ?= runs/results
STUDY := $(BIN)/python study
.PHONY: results-conversion results-conversion-360m results-heads results-transformers results-sst2
.PHONY: results-hybrids results-shakespeare results-recall results-translation results-cross-attention
.DELETE_ON_ERROR:

TEACHER ?= HuggingFaceTB/SmolLM2-135M
STUDENTS ?= local_dot_product local_gated
MEASURES ?= wikitext.json keys_2000.json keys_6000.json rows.jsonl
# These shares of the cache convert a quarter, three quarters and all of the heads.
SHARES ?= 0.76 0.27 0.015
SMOL := $(RESULTS)/$(notdir $(TEACHER))
SPEEDS ?= $(SMOL)/speed.json
smol_model = $(if $(filter teacher,$(1)),hf:$(TEACHER),$(SMOL)/$(1))
NEWS = data.train=$(DATA)/cnn_dailymail/validation_1000.csv.gz data.text_column=article
convert = $(SYNTH_FLAX) convert hf:$(TEACHER) $(SMOL)/$(1) $(NEWS) convert.work_folder=$(SMOL)/fitted

results-conversion: $(foreach name,teacher $(STUDENTS),$(MEASURES:%=$(SMOL)/$(name).%)) $(SPEEDS)
	$(STUDY)/conversion.py table $(SMOL) $(STUDENTS) $(MEASURES:%=--measure %) $(SPEEDS:%=--speeds %)

results-conversion-360m:
	$(MAKE) results-conversion TEACHER=HuggingFaceTB/SmolLM2-360M STUDENTS=local_dot_product \
	  MEASURES=wikitext.json SPEEDS=

results-heads: $(SMOL)/local_gated.report.json $(SHARES:%=$(SMOL)/share_%.json)
	$(STUDY)/conversion.py heads $(SMOL)/heads $^

TRANSFORMERS_PYTHON ?= $(error set TRANSFORMERS_PYTHON to a Python with PyTorch, transformers and click)
results-transformers:
	$(TRANSFORMERS_PYTHON) study/decode_in_transformers.py $(TEACHER)

$(SMOL)/tasks: | $(VENV)/.dev
	$(STUDY)/zero_shot.py write $(DATA)/zero_shot $@

$(SMOL)/teacher.report.json: | $(SMOL)/tasks
	touch $@

$(SMOL)/%.report.json: | $(SMOL)/tasks
	$(call convert,$*) model.attention=$* convert.cache_share=0.51 --json >$@

$(SMOL)/share_%.json: | $(SMOL)/tasks
	$(call convert,share_$*) model.attention=local_gated convert.cache_share=$* train.steps=0 --json >$@

$(SMOL)/%.wikitext.json: $(SMOL)/%.report.json
	$(SYNTH_FLAX) evaluate $(call smol_model,$*) data.eval=$(DATA)/wikitext2/test.txt.gz \
	  model.max_length=1024 data.eval_limit=8 train.batch_size=1 --json >$@

keys = $(STUDY)/conversion.py keys $(call smol_model,$*) $(DATA)/wikitext2/valid.txt.gz $(1) >$@

$(SMOL)/%.keys_2000.json: $(SMOL)/%.report.json
	$(call keys,2000)

$(SMOL)/%.keys_6000.json: $(SMOL)/%.report.json
	$(call keys,6000)

$(SMOL)/%.rows.jsonl: $(SMOL)/%.report.json
	$(SYNTH_FLAX) harness $(call smol_model,$*) train.batch_size=16 --include-path $(SMOL)/tasks \
	  --tasks local_lambada_openai,local_piqa,local_arc_easy --limit 500 --predictions $@

$(SMOL)/speed.json: $(STUDENTS:%=$(SMOL)/%.report.json)
	$(STUDY)/conversion.py speed $(foreach name,teacher $(STUDENTS),$(name)=$(call smol_model,$(name))) >$@

results-sst2: $(VENV)/.installed
	$(SYNTH_FLAX) convert hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english \
	  $(RESULTS)/sst2 model.attention=local_dense model.max_length=64 \
	  data.train=$(DATA)/glue/SST-2/train.tsv.gz data.eval=$(DATA)/glue/SST-2/dev.tsv \
	  data.text_column=sentence data.label_names.0=NEGATIVE data.label_names.1=POSITIVE \
	  convert.fit_steps=100 convert.match_steps=100 train.steps=100 data.buckets=2

results-shakespeare: $(VENV)/.installed
	$(SYNTH_FLAX) compare tiny_shakespeare data.train=$(DATA)/tiny_shakespeare/input.txt.gz \
	  workdir=$(RESULTS)/shakespeare --over seed=0,1,2 \
	  --over model.attention=$(ONE_LAYER),random+dense,dense+dot_product,$(LOCAL)

results-hybrids: $(VENV)/.installed
	$(STUDY)/corpora.py $(DATA) $(RESULTS)/hybrids
	$(STUDY)/hybrids.py $(RESULTS)/hybrids

three_to_one = [$(1),$(1),$(1),dot_product]

results-recall: $(VENV)/.installed
	$(SYNTH_FLAX) compare mqar workdir=$(RESULTS)/recall model.window=8 --over \
	  "model.attention=dot_product,random,local_gated,[local_dot_product,dot_product],[local_random,dot_product],[local_gated,dot_product]"
	$(SYNTH_FLAX) compare mqar workdir=$(RESULTS)/recall_4 model.window=8 model.num_layers=4 --over \
	  "model.attention=$(call three_to_one,local_gated),$(call three_to_one,local_dot_product),$(call three_to_one,local_random)"
	$(SYNTH_FLAX) train mqar workdir=$(RESULTS)/recall_longer model.window=8 model.num_layers=4 train.steps=3600 \
	  "model.attention=$(call three_to_one,local_gated)"

MULTI30K = $(DATA)/multi30k/$(1).en.gz,$(DATA)/multi30k/$(1).de.gz

results-translation: $(VENV)/.installed
	$(SYNTH_FLAX) compare translation data.train=$(call MULTI30K,train) \
	  data.eval=$(call MULTI30K,test_2016_flickr) workdir=$(RESULTS)/translation \
	  --over model.attention=dot_product,fixed_random,random,dense,random+dot_product

CROSS ?= dot_product,[random,dot_product,dot_product],[random,dot_product,random],[none,dot_product,none],dense

results-cross-attention: $(VENV)/.installed
	$(SYNTH_FLAX) compare translation data.train=$(call MULTI30K,train) \
	  data.eval=$(call MULTI30K,test_2016_flickr) workdir=$(RESULTS)/cross_attention \
	  train.steps=1500 train.eval_every=1500 data.buckets=3 \
	  --over seed=0,1 --over "model.cross_attention=$(CROSS)"
