# From raw rollouts to a DICE training set, one file per rule. Copy this, and change the inputs.
OFFLINEKIT ?= offlinekit
RECORD ?= python examples/record.py
OUT ?= build/demo

.PHONY: demo-outputs
demo-outputs: $(OUT)/train.npz

# The inputs: real CartPole rollouts in D4RL's layout. TOOLS is whatever installs the programs.
$(OUT)/expert-raw.hdf5: | $(TOOLS)
	$(RECORD) --policy expert --episodes 20 --seed 0 -o $@

$(OUT)/random-raw.hdf5: | $(TOOLS)
	$(RECORD) --policy random --episodes 200 --seed 1 -o $@

$(OUT)/expert.hdf5: $(OUT)/expert-raw.hdf5
	$(OFFLINEKIT) convert $< -o $@

$(OUT)/random.hdf5: $(OUT)/random-raw.hdf5
	$(OFFLINEKIT) convert $< -o $@

$(OUT)/mixed.hdf5: $(OUT)/expert.hdf5 $(OUT)/random.hdf5
	$(OFFLINEKIT) mix --expert $< --expert-episodes 10 --offline $(word 2,$^) -o $@

$(OUT)/stats.json: $(OUT)/mixed.hdf5
	$(OFFLINEKIT) stats $< -o $@

$(OUT)/normalized.hdf5: $(OUT)/mixed.hdf5 $(OUT)/stats.json
	$(OFFLINEKIT) normalize $< --stats $(word 2,$^) -o $@

$(OUT)/absorbed.hdf5: $(OUT)/normalized.hdf5
	$(OFFLINEKIT) absorb $< -o $@

$(OUT)/masked.hdf5: $(OUT)/absorbed.hdf5
	$(OFFLINEKIT) mask $< --name expert --where expert -o $@

$(OUT)/train.npz: $(OUT)/masked.hdf5
	$(OFFLINEKIT) export $< --to dice -o $@
	$(OFFLINEKIT) info $<
