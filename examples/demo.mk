# From raw rollouts to a DICE training set, in one pipe. Copy this, and change the inputs.
OFFLINEKIT ?= offlinekit
RECORD ?= python examples/record.py
OUT ?= build/demo

.PHONY: demo-outputs FORCE
demo-outputs: $(OUT)/train.npz

# The inputs: real CartPole rollouts in D4RL's layout. TOOLS is whatever installs the programs.
$(OUT)/expert-raw.hdf5: | $(TOOLS)
	$(RECORD) --policy expert --episodes 20 --seed 0 -o $@

$(OUT)/random-raw.hdf5: | $(TOOLS)
	$(RECORD) --policy random --episodes 200 --seed 1 -o $@

# The pipe carries a recipe, which the last command runs. That one does nothing if neither an
# option nor an input has changed, so make may ask it every time.
$(OUT)/masked.hdf5: $(OUT)/expert-raw.hdf5 $(OUT)/random-raw.hdf5 FORCE
	$(OFFLINEKIT) mix --expert $< --expert-episodes 10 --offline $(word 2,$^) -o - \
	| $(OFFLINEKIT) normalize - -o - \
	| $(OFFLINEKIT) absorb - -o - \
	| $(OFFLINEKIT) mask - --name expert --where expert --if-changed -o $@

$(OUT)/train.npz: $(OUT)/masked.hdf5
	$(OFFLINEKIT) export $< -o $@
	$(OFFLINEKIT) info $<
