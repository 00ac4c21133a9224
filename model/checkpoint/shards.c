#include "model/checkpoint/shards.h"

#include <string.h>

#include "base/sizes.h"
#include "model/checkpoint/hub.h"

#define SINGLE "model.safetensors"
#define INDEX "model.safetensors.index.json"

/* Links are followed: the Hugging Face cache is made of them. */
static bool stays_inside(const char *file) {
    return file[0] != '\0' && file[0] != '/' && strncmp(file, "../", 3) != 0 && !strstr(file, "/../");
}

static rf_status add_file(const char *model, const char *folder, const char *name, rf_shards *shards) {
    rf_path path;
    rf_safetensors *file = NULL;
    RF_TRY(rf_find_file(model, folder, name, &path));
    RF_TRY(rf_safetensors_open(path.text, &file));
    shards->files[shards->count++] = file;
    for (size_t i = 0; rf_safetensors_name(file, i); i++) {
        const char *tensor = rf_safetensors_name(file, i);
        if (rf_shards_have(shards, tensor))
            return rf_refuse("%s holds %s, and so does another shard. They come from different saves.", path.text,
                             tensor);
        if (json_object_set_new(shards->untaken, tensor, json_integer(shards->count - 1)) != 0)
            return rf_fail("out of host memory while reading %s.", path.text);
    }
    return RF_OK;
}

/* As in transformers, the index only lists the files: their own headers say what they hold. */
static rf_status add_listed_files(const char *model, const char *folder, json_t *map, json_t *seen, rf_shards *shards) {
    if (json_object_size(map) == 0) return rf_refuse("%s/" INDEX " has no weight_map.", folder);
    RF_TRY(RF_NEW(shards->files, json_object_size(map)));
    const char *tensor = NULL;
    json_t *value = NULL;
    json_object_foreach(map, tensor, value) {
        const char *file = rf_json_word(value);
        if (!file || !stays_inside(file))
            return rf_refuse("%s/" INDEX " must name a file inside that folder for %s.", folder, tensor);
        if (json_object_get(seen, file)) continue;
        json_object_set_new(seen, file, json_true());
        RF_TRY(add_file(model, folder, file, shards));
    }
    return RF_OK;
}

static rf_status open_index(const char *model, const char *folder, rf_shards *shards) {
    rf_path path;
    json_t *index = NULL;
    RF_TRY(rf_find_file(model, folder, INDEX, &path));
    RF_TRY(rf_json_load(path.text, &index));
    json_t *seen = json_object();
    const rf_status status = add_listed_files(model, folder, json_object_get(index, "weight_map"), seen, shards);
    json_decref(seen);
    json_decref(index);
    return status;
}

/* Saving in shards leaves an older single file, which transformers would go on reading. Saving as one file leaves the
 * index but none of its shards, and that is no fault. */
static rf_status refuse_two_saves(const char *folder) {
    rf_path path;
    json_t *index = NULL, *value = NULL;
    const char *tensor = NULL;
    RF_TRY(rf_path_format(&path, "%s/" INDEX, folder));
    RF_TRY(rf_json_load(path.text, &index));
    rf_status status = RF_OK;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, value) {
        const char *file = rf_json_word(value);
        if (status == RF_OK && file && strcmp(file, SINGLE) != 0 && rf_folder_has(folder, file))
            status = rf_refuse(
                "%s has both " SINGLE " and " INDEX
                ", which names other shards, such as %s. They come from different saves: remove the older one.",
                folder, file);
    }
    json_decref(index);
    return status;
}

rf_status rf_shards_open(const char *model, const char *folder, rf_shards *shards) {
    *shards = (rf_shards){.untaken = json_object()};
    if (rf_folder_has(folder, SINGLE)) {
        if (rf_folder_has(folder, INDEX)) RF_TRY(refuse_two_saves(folder));
        RF_TRY(RF_NEW(shards->files, 1));
        return add_file(model, folder, SINGLE, shards);
    }
    if (rf_folder_has(folder, INDEX)) return open_index(model, folder, shards);
    if (rf_folder_has(folder, "pytorch_model.bin") || rf_folder_has(folder, "pytorch_model.bin.index.json"))
        return rf_refuse(
            "%s has its weights only as pytorch_model.bin, a pickle. Convert them to safetensors with "
            "transformers' save_pretrained.",
            model);
    rf_report_missing(model, SINGLE " or " INDEX);
    return RF_BAD_INPUT;
}

void rf_shards_close(rf_shards *shards) {
    for (int i = 0; i < shards->count; i++) rf_safetensors_close(shards->files[i]);
    free((void *)shards->files);
    json_decref(shards->untaken);
    *shards = (rf_shards){0};
}

bool rf_shards_have(const rf_shards *shards, const char *name) {
    return json_object_get(shards->untaken, name) != NULL;
}

rf_status rf_shards_take(rf_shards *shards, const char *name, rf_stored_tensor *tensor) {
    const rf_safetensors *file = shards->files[json_integer_value(json_object_get(shards->untaken, name))];
    json_object_del(shards->untaken, name);
    return rf_safetensors_get(file, name, tensor);
}
