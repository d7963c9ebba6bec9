# Each target sets up .venv by itself. To use an interpreter that already has the packages:
#     make bench PYTHON=python3
# ARGS is passed on: make bench ARGS="--kernel implicit_gemm --suite ranked"

ifeq ($(origin PYTHON), command line)
SETUP :=
else
PYTHON := .venv/bin/python
SETUP := .venv/installed
endif

.PHONY: bench test lint sanitize test-triton docs tables shipped-table cost-model
.PHONY: results board layers studies programs guard zoo training transforms compiled decoders
.PHONY: sequences site

bench: $(SETUP)
	$(PYTHON) run_bench.py $(ARGS)

# On all cores. For a debugger, one process is better: make test ARGS=-n0
test: $(SETUP)
	$(PYTHON) -m pytest -n auto --maxprocesses 12 --dist worksteal $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Without torch's caching allocator each tensor is its own allocation, so an overrun is visible.
sanitize: $(SETUP)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(PYTHON) -m pytest -q -m awkward $(ARGS)

# The quick tests on another Triton: make test-triton TRITON=3.6.0 (default: the newest release).
OTHER_TRITON = build/tested-triton-$(or $(TRITON),newest)
test-triton: $(SETUP)
	rm -rf $(OTHER_TRITON)
	$(PYTHON) -m pip install -q --no-deps --target $(OTHER_TRITON) triton$(if $(TRITON),==$(TRITON))
	PYTHONPATH=$(CURDIR)/$(OTHER_TRITON) $(PYTHON) -m pytest -m quick $(ARGS)

# Measure again everything that the docs quote. Needs ncu, and the extras cudnn and models.
# With RESUME=1, a result is kept if the kernels that it measured have not changed.
results: board layers studies programs guard zoo training transforms compiled decoders sequences

GO_ON = $(if $(RESUME),--resume)
MEASURE = $(PYTHON) run_bench.py $(GO_ON) --json docs/results/$(1).json
STUDY = $(PYTHON) -m $(2) $(GO_ON) docs/results/$(1).json

# The ladder on the leaderboard's shapes.
ONE_PART = --suite ranked --kernel tensor_core --baseline cudnn_benchmark,cudnn_channels_last,cudnn_tf32
board: $(SETUP)
	$(call MEASURE,board) --suite board --kernel all,auto
	$(call MEASURE,batch) --suite batch --kernel tensor_core,fft --baseline none
	$(call MEASURE,tf32) $(ONE_PART) --precision tf32
	$(call MEASURE,fp16) $(ONE_PART) --dtype fp16

# Typical layers, as plain calls and as graph replays.
CUDNN = cudnn,cudnn_benchmark,cudnn_channels_last,cudnn_chunked,cudnn_graph_api,cudnn_tf32
FAST = --kernel implicit_gemm,tensor_core,fft,depthwise,tma,pointwise,auto --baseline $(CUDNN)
AUTO = --kernel auto --baseline cudnn_benchmark,cudnn_channels_last
HALF = --suite cnn --dtype fp16 --channels-last --kernel auto --baseline cudnn_benchmark
DEPTHWISE = --suite depthwise --kernel depthwise --baseline cudnn_benchmark,cudnn_channels_last --cuda-graph
layers: $(SETUP)
	$(call MEASURE,cnn) --suite cnn $(FAST)
	$(call MEASURE,cnn_graph) --suite cnn $(FAST) --cuda-graph
	$(call MEASURE,cnn_fp16) $(HALF)
	$(call MEASURE,cnn_fp16_graph) $(HALF) --cuda-graph
	$(call MEASURE,layers) --suite layers $(AUTO)
	$(call MEASURE,layers_graph) --suite layers $(AUTO) --cuda-graph
	$(call MEASURE,depthwise) $(DEPTHWISE)
	$(call MEASURE,depthwise_fp16) $(DEPTHWISE) --dtype fp16
	$(call MEASURE,map) --suite map --kernel implicit_gemm,tensor_core,fft --baseline cudnn_benchmark --cuda-graph

# What the lessons quote beside the benchmark.
studies: $(SETUP)
	$(call STUDY,host,tools.measure.host)
	$(call STUDY,models,tools.measure.models)
	$(call STUDY,failures,tools.measure.failures)
	$(call STUDY,counters,triton_conv.bench.counters)
	$(call STUDY,tuning/study,tools.measure.tuning_costs)
	$(call STUDY,repair,tools.measure.repair_risk)

# Layers that nobody here chose, in three number formats; then the layers of lessons 5, 9, 11 and 16.
ZOO = --suite zoo --kernel auto --cuda-graph
BF16 = --dtype bf16 --channels-last
TMA_LESSONS = --padding 1 --dtype fp16 --channels-last --kernel tensor_core,tma --baseline cudnn_benchmark --cuda-graph
zoo: $(SETUP)
	$(call MEASURE,zoo_bf16) $(ZOO) $(BF16) --baseline cudnn_benchmark
	$(call MEASURE,zoo_tf32) $(ZOO) --precision tf32 --baseline cudnn_tf32
	$(call MEASURE,zoo_fp32) $(ZOO) --baseline cudnn_benchmark
	$(call MEASURE,fused) --suite vae $(BF16) --bias --residual --activation silu --kernel auto --baseline cudnn_benchmark,torch_compile --cuda-graph
	$(call MEASURE,boxes) --input 2x128x512x512 --weight 128x128x3x3 $(TMA_LESSONS)
	$(call MEASURE,split_k) --input 1x512x7x7 --weight 512x512x3x3 $(TMA_LESSONS)
	$(call MEASURE,one_by_one) --input 64x256x56x56 --weight 64x256x1x1 --kernel implicit_gemm,tensor_core,pointwise --baseline cudnn_benchmark,cudnn_tf32 --cuda-graph

# The layers of real networks: all three passes together, and each pass alone. Then whole steps.
NETWORKS = --suite networks --kernel auto --cuda-graph
PASSES = $(NETWORKS) --pass forward,input_gradient,weight_gradient
training: $(SETUP)
	$(call MEASURE,training_bf16) $(NETWORKS) --backward $(BF16) --baseline cudnn_benchmark
	$(call MEASURE,training_tf32) $(NETWORKS) --backward --precision tf32 --baseline cudnn_tf32
	$(call MEASURE,training_fp32) $(NETWORKS) --backward --baseline cudnn_benchmark
	$(call MEASURE,passes_bf16) $(PASSES) $(BF16) --baseline cudnn_benchmark
	$(call MEASURE,passes_tf32) $(PASSES) --precision tf32 --baseline cudnn_tf32
	$(call STUDY,networks,tools.measure.training_step)

# Whole models under each compiler. They compile side by side, which takes about 60 GB of the GPU.
MODELS = resnet50:64,resnet50:1,efficientnet_b0:64,convnext_tiny:64,cs3darknet_m:64,resnet50:64:train,unet3d:2:train
compiled: $(SETUP)
	$(PYTHON) run_bench.py --json docs/results/compiled.json --model $(MODELS) $(BF16) --baseline eager,max_autotune,convert

# diffusers' autoencoders; one layer in fp8; and fp8's error with trained weights.
DECODERS = wan_decoder,sd_decoder,sd_decoder_1024,sd_encoder
FP8 = $(BF16) --precision fp8
decoders: $(SETUP)
	$(PYTHON) run_bench.py --json docs/results/decoders.json --model $(DECODERS) $(FP8) --baseline eager,whole_graph
	$(call MEASURE,fp8) --input 2x512x128x128 --weight 512x512x3x3 --padding 1 $(FP8) --kernel auto --baseline cudnn_benchmark,fp8_by_cudnn
	$(call STUDY,fp8_images,tools.measure.fp8_images)

sequences: $(SETUP)
	$(PYTHON) run_bench.py --json docs/results/sequences.json --model mamba_conv,mamba_gate:8:train,hifigan $(BF16) --baseline eager,fla,copy
	$(PYTHON) -m tools.measure.lengths docs/results/lengths.json

# Long filters beside torch.fft, and Winograd's method beside the direct sums.
transforms: $(SETUP)
	$(call MEASURE,long) --suite long --kernel auto --cuda-graph
	$(call MEASURE,winograd) --suite winograd --kernel tensor_core,tma,winograd,auto --baseline cudnn_benchmark,cudnn_tf32 --cuda-graph

# What `auto`'s guard costs on data that it lets pass, and on data that it recomputes.
guard: $(SETUP)
	for data in gaussian relu photo; do \
		$(call MEASURE,guard_$$data) --suite board --data $$data --kernel fft,auto --baseline none || exit; \
	done
	for data in mask hot; do \
		$(call MEASURE,guard_$$data) --suite board --data $$data --kernel auto --baseline cudnn_benchmark || exit; \
	done
	$(call STUDY,hard_data,tools.measure.hard_data)

# The lessons' short programs beside their rungs; then lesson 4's steps under the leaderboard's Triton.
STEPS = $(sort $(wildcard tutorials/programs/gemm_steps/*.py))
PROGRAMS = $(patsubst %,tutorials/programs/%.py,fft im2col implicit_gemm naive tensor_core tiled)
FILES = --suite ranked --baseline cudnn_benchmark $(addprefix --file ,$(STEPS) $(1))
programs: $(SETUP) build/triton-3.7.0
	$(call MEASURE,programs) $(call FILES,$(PROGRAMS)) --kernel naive,tiled,im2col,implicit_gemm,tensor_core,fft,tma
	$(call STUDY,step_counters,triton_conv.bench.counters $(addprefix --program ,$(STEPS)))
	PYTHONPATH=$(CURDIR)/build/triton-3.7.0 $(call MEASURE,steps_triton_3_7) \
		$(call FILES,tutorials/programs/implicit_gemm.py) --kernel implicit_gemm

build/triton-%: | $(SETUP)
	$(PYTHON) -m pip install -q --no-deps --target $@ triton==$*

# Tune this GPU's shipped table afresh, measure the landscapes, and fit the cost model to both.
TUNE = TRITON_CONV_CACHE=build/tables $(PYTHON) -m triton_conv tune
tables: shipped-table
	$(MAKE) cost-model

shipped-table: $(SETUP)
	$(if $(RESUME),,rm -rf build/tables)
	$(TUNE) --suite board --kernel all
	$(TUNE) --suite cnn
	$(TUNE) --suite cnn --dtype fp16 --channels-last
	$(TUNE) --suite depthwise --kernel depthwise
	$(TUNE) --suite depthwise --kernel depthwise --dtype fp16
	$(TUNE) --suite depthwise --kernel depthwise --dtype fp16 --channels-last
	$(TUNE) --suite long --kernel polyphase
	$(TUNE) --suite ranked --kernel tensor_core --precision tf32
	$(TUNE) --suite ranked --kernel tensor_core --dtype fp16
	cp build/tables/*.json autotune/tables/

cost-model: $(SETUP)
	mkdir -p docs/results/tuning
	$(PYTHON) -m tools.measure.tuning_study docs/results/tuning fit_sample --shortlist 9 $(GO_ON) $(ARGS)
	$(PYTHON) -m tools.measure.fit_model docs/results/tuning/fit*.json autotune/tables/*.json
	$(PYTHON) -m tools.measure.tuning_study docs/results/tuning fresh --shortlist 8 $(GO_ON)
	$(PYTHON) -m tools.measure.tuning_study docs/results/tuning unseen warps_and_stages $(GO_ON)
	$(PYTHON) -m tools.measure.cross_validate --auto docs/results/tuning/fresh.json

docs: $(SETUP)
	$(PYTHON) -m tools.docs.build

site: $(SETUP)
	$(PYTHON) -m tools.site

.venv/installed: requirements.txt requirements.lock
	python3 -m venv .venv
	.venv/bin/python -m pip install -q -r requirements.txt -c requirements.lock
	.venv/bin/python -m pip install -q --no-deps --no-build-isolation -e .
	touch $@
