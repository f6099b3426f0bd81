// The parts of `diagnose`: measure what a rotation did (angles.c), find the variant that explains
// it (variant.c), and put that into words (diagnose.c). NaN stands for what the data cannot tell.
#ifndef PHASOR_DIAGNOSE_H
#define PHASOR_DIAGNOSE_H

#include "base/memory.h"
#include "base/npy.h"

typedef struct {
    Npy before, after;
    int position_axis, dim_axis; // every other axis counts as heads
} Dump;

typedef enum {
    UNCHANGED,   // the two arrays are equal
    NO_ROTATION, // no pairing keeps the lengths of pairs, or heads turn differently
    NO_PROGRESS, // a rotation, but its angles do not grow evenly with the position
    ROPE
} Outcome;

typedef struct {
    Outcome outcome;
    int positions, head_dim;
    ph_pairing pairing;
    int dims;           // as far as any change shows
    bool dims_are_sure; // false if slower pairs could be turning by too little to show
    double amplitude, amplitude_error;
    int direction;
    double start;                     // the position of the first row
    double frequencies[PH_MAX_PAIRS]; // in `direction`
    double errors[PH_MAX_PAIRS];      // their standard errors; infinite where the angles were noise
    double angle_error;               // the angles' rounding, as a share of the angle; 0 if none shows
    double residual;                  // of AFTER from what these give, as a share of its length
} Rotation;

bool measure_rotation(Rotation *rotation, const Dump *dump, ph_error *err);

// How far a frequency may be from the measured one and still count as the same.
double frequency_tolerance(const Rotation *rotation, int pair);

typedef struct {
    const char *scaling; // or NULL
    double theta, factor;
} Variant;

Variant identify_variant(const Rotation *rotation);

// The shortest decimal within `error` of `value`.
double shortest_within(double value, double error);

#endif
