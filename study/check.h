// The parts of `check`.
#ifndef PHASOR_CHECK_H
#define PHASOR_CHECK_H

#include "commands/job.h"
#include "study/reference.h"

typedef struct {
    const char *name, *claim;
    double error, bound; // the error is NaN where the claim does not apply
} Result;

typedef struct {
    int count;
    Result items[24];
} Results;

static inline bool has_failed(const Result *result) { return result->error > result->bound; }

// Adds a result. Of two with one name, the worse stays.
void record(Results *results, const char *name, const char *claim, double error, double bound);

// The identities of RoPE, on the real table and rotation (identities.c). `truth` gives the true table.
void check_identities(Results *results, const ph_rope *rope, const ph_rope *truth);

// ---- Known faults (faults.c)

typedef enum {
    NO_FAULT,
    WRONG_PAIRING,
    WRONG_THETA,
    WRONG_DIRECTION,
    K_NOT_ROTATED,
    V_ROTATED,
    CACHE_OFF_BY_ONE,
    DEGREES,
    BF16_ANGLES,
    SCALING_DROPPED,
    AMPLITUDE_DROPPED,
    FAULTS
} Fault;

extern const char *const FAULT_NAMES[FAULTS];

// An engine with a fault: it is given these settings, and saboteur_observe as its observer.
typedef struct {
    Fault fault;
    const ph_config *config;
    ph_rope ropes[PH_MAX_ROPES];
    double divisors[PH_MAX_ROPES][2][PH_MAX_PAIRS];
    float *q, *k; // room for one call's rows, to keep them as they were before the rotation
} Saboteur;

// Fills in `ropes` from the true settings.
void saboteur_prepare(Saboteur *saboteur, const ph_rope *truth);
ph_observer saboteur_observe;

// ---- Other settings, by their loss (rank.c)

typedef struct {
    char flags[48]; // the options that select it; empty for the settings in use
    bool is_far;    // so unlike the settings in use that a sound model should show it
    ph_rope ropes[PH_MAX_ROPES];
    double loss, change, uncertainty; // the change from the settings in use, and its standard error
} Candidate;

typedef struct {
    int count, n_tokens;
    Candidate items[20]; // by loss
    const char *verdict; // "confirmed", "beaten" or "inconclusive"
} Ranking;

bool rank_settings(Ranking *ranking, Job *job);
void print_ranking(const Ranking *ranking, bool json);

#endif
